"""Causes that are particular to transformers. They apply only once the user has imported it."""

from __future__ import annotations

import re
import sys
from typing import Any

from torch import nn

from ..report import Fix
from .causes import Advice, cause
from .evidence import Evidence
from .heads import classes_needed, wider_head
from .names import instances, module_expression
from .positions import first_position, truncation


def _class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"transformers.{module}"), name, None)


def _model(evidence: Evidence) -> tuple[str | None, Any]:
    """The outermost transformers model around the running module, and its name in the notebook."""
    pretrained, placement = _class("modeling_utils", "PreTrainedModel"), evidence.placement
    if pretrained and placement:
        for path, member in placement.root.named_modules():
            if isinstance(member, pretrained) and any(one is evidence.module for one in member.modules()):
                return placement.root_name and module_expression(placement.root_name, path), member
    return None, None


def is_in_model(evidence: Evidence) -> bool:
    return _model(evidence)[1] is not None


def is_tokenizer(value: Any) -> bool:
    base = _class("tokenization_utils_base", "PreTrainedTokenizerBase")
    return bool(base) and issubclass(type(value), base)


def _running(evidence: Evidence, *names: str) -> bool:
    return evidence.finding.kind == "index" and (evidence.finding.module or "").endswith(names)


def tokenizer_for(evidence: Evidence) -> tuple[str, Any] | None:
    """The tokenizer that made these ids: the only one in the notebook that can have."""
    base = _class("tokenization_utils_base", "PreTrainedTokenizerBase")
    if not (base and evidence.is_lookup):
        return None
    found: dict[int, tuple[str, Any]] = {}
    for name, tokenizer in instances(evidence.namespace, base, depth=1):
        if evidence.size <= evidence.bad[-1] < len(tokenizer):
            found.setdefault(id(tokenizer), (name, tokenizer))
    if len(found) != 1:
        return None
    name, tokenizer = next(iter(found.values()))
    if model := _model(evidence)[1]:
        tokens = model.get_input_embeddings() is evidence.module
    else:
        tokens = evidence.size == tokenizer.vocab_size
    return (name, tokenizer) if tokens else None


@cause
def another_models_tokenizer(evidence: Evidence) -> Advice | None:
    """A tokenizer with a larger vocabulary than the model's"""
    found = tokenizer_for(evidence)
    if not found or found[1].vocab_size <= evidence.size:
        return None
    (name, tokenizer), model = found, _model(evidence)[1]
    sizes = f"`{name}` knows {tokenizer.vocab_size} tokens before any were added, and the model {evidence.size}"
    if not model.name_or_path or model.name_or_path == tokenizer.name_or_path:
        return Advice(
            f"{sizes}, so it is probably another model's tokenizer. Use the one made for this model; or, for a "
            f"model trained from scratch, put `vocab_size=len({name})` in its config."
        )
    load = f"{name} = AutoTokenizer.from_pretrained({model.name_or_path!r})"
    made_there = re.findall(rf"(?m)^\s*(\w+ = {re.escape(name)}\(.*\))\s*$", evidence.source)
    line = evidence.site.lines[-1].text if evidence.site.lines else None
    again = [one for one in made_there[-1:] if re.search(rf"\b{one.split()[0]}\b", line or "")]
    prefix = [] if "AutoTokenizer" in evidence.namespace else ["from transformers import AutoTokenizer"]
    return Advice(
        f"{sizes}, so it is probably another model's tokenizer. Load the model's own, and encode the text again.",
        evidence.before_cell_line("; ".join([*prefix, load, *again])),
    )


def _resize(evidence: Evidence, tokenizer_name: str) -> Fix | None:
    name = _model(evidence)[0]
    return evidence.before_cell_line(f"{name}.resize_token_embeddings(len({tokenizer_name}))") if name else None


@cause
def resized_to_vocab_size(evidence: Evidence) -> Advice | None:
    """Embeddings resized to `vocab_size`, which leaves out added tokens"""
    found = tokenizer_for(evidence)
    resizes = re.findall(r"resize_token_embeddings\((.*)\)", evidence.source)
    if not (found and resizes and "vocab_size" in resizes[-1] and found[1].vocab_size == evidence.size):
        return None
    name, tokenizer = found
    return Advice(
        f"The embeddings were resized to `vocab_size` ({tokenizer.vocab_size}), which leaves out added tokens. "
        f"`len({name})` is {len(tokenizer)}.",
        _resize(evidence, name),
        guess=False,
    )


@cause
def tokens_added_without_resize(evidence: Evidence) -> Advice | None:
    """Tokens added to the tokenizer, but not to the model"""
    found = tokenizer_for(evidence)
    if not found or evidence.finding.value not in found[1].added_tokens_decoder:
        return None
    name, tokenizer = found
    token = tokenizer.convert_ids_to_tokens(evidence.finding.value)
    return Advice(
        f"`{token}` was added to `{name}`, which now has {len(tokenizer)} tokens, but the model still has rows "
        f"for {evidence.size}. It needs `len({name})` rows.",
        _resize(evidence, name),
        guess=False,
    )


@cause
def token_types_not_in_model(evidence: Evidence) -> Advice | None:
    """`token_type_ids` beyond `type_vocab_size`"""
    if not (_running(evidence, "token_type_embeddings") and evidence.bad and 0 < evidence.bad[-1] < 10):
        return None
    return Advice(
        f"This model has `type_vocab_size={evidence.size}`, but `token_type_ids` holds {evidence.bad[-1]}. "
        "Leave `token_type_ids` out, or make it all 0.",
        evidence.reassign("{0} * 0"),
        guess=False,
    )


@cause
def layout_boxes(evidence: Evidence) -> Advice | None:
    """LayoutLM boxes in pixels, or inside out"""
    if not _running(evidence, *(f"{axis}_position_embeddings" for axis in "xyhw")) or not evidence.bad:
        return None
    if evidence.bad[0] < 0:
        return Advice("A box has a negative coordinate or size. `bbox` must be (left, top, right, bottom), 0 to 1000.")
    boxes = evidence.holder is not None and evidence.holder.tensor.shape[-1:] == (4,)
    return Advice(
        f"`bbox` holds {evidence.bad[-1]}, but this model takes boxes scaled to 0 to 1000, so these are probably "
        "pixels. Multiply by 1000 and divide by the page's size; the largest coordinate can stand in for that.",
        evidence.reassign("{0} * 1000 // {0}.max()") if boxes else None,
    )


@cause
def past_the_last_position(evidence: Evidence) -> Advice | None:
    """A sequence or generation longer than a transformers model's position table"""
    model = _model(evidence)[1]
    if model is None or not evidence.bad or evidence.bad[0] != evidence.size:
        return None
    # RoBERTa gathers its token types by position, ahead of the position table itself.
    looks_up_positions = _running(evidence, "wpe", "position_embeddings", "embed_positions", "positions_embed")
    if not looks_up_positions and not (evidence.finding.op == "gather" and first_position(evidence)):
        return None
    reserved = first_position(evidence) or _reserved_positions(evidence.module)
    limit, length = evidence.size - reserved, evidence.bad[-1] + 1 - reserved
    room = f"at most {limit} tokens" + (f" ({evidence.size} positions, less {reserved} reserved)" * bool(reserved))
    line = evidence.finding.line or ""
    if ".generate(" in line and (evidence.finding.shape or [0])[-1] == 1:
        text = f"Generation ran past the model's last position. Prompt and new text together may be {room}."
        return Advice(text, _shorter_generation(line, limit), guess=False)
    text = f"This sequence has {length} tokens, but the model takes {room}."
    root = evidence.placement
    if root and root.root_name and getattr(type(root.root), "max_seq_length", None):
        return Advice(text, evidence.before_cell_line(f"{root.root_name}.max_seq_length = {limit}"), guess=False)
    text += f" Tokenize with `truncation=True, max_length={limit}`."
    return Advice(text, truncation(evidence, length, limit), guess=False)


def _reserved_positions(table: nn.Module | None) -> int:
    padding = getattr(table, "padding_idx", None)
    return getattr(table, "offset", 0) if padding is None else padding + 1


def _shorter_generation(line: str, limit: int) -> Fix | None:
    length = r"\b(max_new_tokens|max_length)\s*=\s*[\w.]+(?=\s*[,)])"
    if not re.search(length, line):
        return None
    code = re.sub(r",\s*min_(new_tokens|length)\s*=\s*[\w.]+(?=\s*[,)])", "", line)
    return Fix(re.sub(length, f"max_length={limit}", code), line, replaces=True)


@cause
def too_few_num_labels(evidence: Evidence) -> Advice | None:
    """More classes than `num_labels`"""
    needed, pretrained = classes_needed(evidence), _class("modeling_utils", "PreTrainedModel")
    if not (needed and pretrained):
        return None
    name, model = _model(evidence)
    if model is None:  # the loss module is a temporary, which belongs to no model
        models = {id(one): (name, one) for name, one in instances(evidence.namespace, pretrained, depth=0)}
        name, model = next(iter(models.values())) if len(models) == 1 else (None, None)
    if model is None or model.config.num_labels != evidence.size or "Classification" not in type(model).__name__:
        return None
    head = name and wider_head(name, model, evidence.size, needed)
    return Advice(
        f"The labels run from 0 to {needed - 1}, but the model has `num_labels={evidence.size}`. Unless the data "
        f"is wrong, build it with `num_labels={needed}` or more.",
        evidence.before_cell_line(f"{head}; {name}.num_labels = {name}.config.num_labels = {needed}") if head else None,
    )
