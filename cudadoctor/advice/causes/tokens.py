"""Causes of a bad token, token type or box in a transformers model."""

from __future__ import annotations

import ast
import re
from pathlib import Path

from ...report import Fix
from ..evidence import Evidence
from ..facts import Fact
from ..fixes import edits
from ..history import Statement
from ..pretrained import checkpoint_of_model, has_adapters, is_running, is_token_table, running_model, tokenizer_for
from .cause import Advice, cause, cause_unless

_ADDS_TOKENS = r"\badd_(special_)?tokens\(|\bsetup_chat_format\(|from_pretrained\(.*_tokens?="
_TAKES_THE_WEIGHTS = r"\.parameters\(\)|Trainer\(|\.prepare\(|\bcompile\("
_UNDER_PEFT = (
    " Do that before `get_peft_model`. PEFT freezes the new rows, so also give your LoRA config "
    "`trainable_token_indices` with their ids, and resize again before you load the adapter."
)


@cause_unless(Fact.ONE_CHECKPOINT)
def another_models_tokenizer(evidence: Evidence) -> Advice | None:
    """A tokenizer with a larger vocabulary than the model's"""
    found = tokenizer_for(evidence)
    if not found or found[1].vocab_size <= evidence.size:
        return None
    (name, tokenizer), model = found, running_model(evidence)[1]
    sizes = f"`{name}` knows {tokenizer.vocab_size} tokens before any were added, and the model {evidence.size}"
    if not checkpoint_of_model(evidence):
        return Advice(
            f"{sizes}, so it is probably another model's tokenizer. Use the one made for this model; or, for a "
            f"model trained from scratch, put `vocab_size=len({name})` in its config."
        )
    folder = Path(checkpoint_of_model(evidence))
    if folder.is_dir() and not any(folder.glob("tokenizer*")):
        return Advice(
            f"{sizes}, so it is probably another model's tokenizer. `{folder}` has none, so use the one that the model "
            "was trained with. Or, to train it for this tokenizer, resize its embeddings after you load it."
        )
    text = f"{sizes}, so it is probably another model's tokenizer. Load the model's own, and encode the text again."
    loaded = evidence.history.binding(name)
    calls = loaded.calls(r"AutoTokenizer\.from_pretrained") if loaded else []
    if not (loaded and calls and calls[0].args):
        return Advice(text)
    return Advice(text, edits.replaced(loaded, calls[0].args[0], repr(str(model.name_or_path))))


@cause
def resized_to_vocab_size(evidence: Evidence) -> Advice | None:
    """Embeddings resized to `vocab_size`, which leaves out added tokens"""
    found = tokenizer_for(evidence)
    resizes = [(one, call) for one in evidence.history.statements for call in one.calls("resize_token_embeddings")]
    if not (found and resizes and "vocab_size" in ast.unparse(resizes[-1][1]) and found[1].vocab_size == evidence.size):
        return None
    (name, tokenizer), (statement, call) = found, resizes[-1]
    adding, is_under_peft = _adding(evidence, name), _is_under_peft(evidence)
    is_enough = call.args and adding and adding.order < statement.order and not is_under_peft
    return Advice(
        f"The embeddings were resized to `vocab_size` ({tokenizer.vocab_size}), which leaves out added tokens. "
        f"Resize them to `len({name})`, which is {len(tokenizer)}.{_UNDER_PEFT if is_under_peft else ''}",
        edits.replaced(statement, call.args[0], f"len({name})") if is_enough else None,
        guess=False,
    )


@cause
def tokens_added_without_resize(evidence: Evidence) -> Advice | None:
    """Tokens added to the tokenizer, but not to the model"""
    found = tokenizer_for(evidence)
    if not found or evidence.finding.value not in found[1].added_tokens_decoder:
        return None
    (name, tokenizer), model = found, running_model(evidence)[0]
    token, adding = tokenizer.convert_ids_to_tokens(evidence.finding.value), _adding(evidence, name)
    if not adding:
        return None
    sources = [*evidence.history.behind(adding.names | {name}, adding.order), adding]
    is_named = any(repr(token)[1:-1] in one.text for one in sources)
    if not is_named and adding.names <= {name}:
        return None  # the notebook spells out what it adds, and this token came with the tokenizer
    text = f"You {'added' if is_named else 'probably added'} `{token}` to `{name}`, but the model has no row for it."
    resize = f"resize_token_embeddings(len({name}))"
    if _is_under_peft(evidence):
        return Advice(f"{text} Call the model's `{resize}`.{_UNDER_PEFT}", guess=not is_named)
    fix = _resizing(evidence, model, adding, f"{model}.{resize}") if model else None
    how = "" if fix else f" Call the model's `{resize}` once, before you make the optimizer or the Trainer."
    return Advice(f"{text} It needs {len(tokenizer)} rows, and has {evidence.size}.{how}", fix, guess=not is_named)


def _adding(evidence: Evidence, tokenizer: str) -> Statement | None:
    """The last statement that has added tokens to it, since it was loaded."""
    loaded = evidence.history.binding(tokenizer)
    since = evidence.history.statements[loaded.order if loaded else 0 :]
    own = [one for one in since if tokenizer in one.names | one.binds and not one.is_definition]
    adding = [one for one in own if any(re.search(_ADDS_TOKENS, part.text) for part in _with_helpers(evidence, one))]
    return adding[-1] if adding else None


def _with_helpers(evidence: Evidence, statement: Statement) -> list[Statement]:
    """A statement, and the user's functions that it calls."""
    definitions = (evidence.history.binding(name) for name in statement.names)
    return [statement, *(one for one in definitions if one and one.is_definition)]


def _is_under_peft(evidence: Evidence) -> bool:
    model = running_model(evidence)[1]
    return model is not None and has_adapters(model)


def _resizing(evidence: Evidence, model: str, adding: Statement, code: str) -> Fix | None:
    """The fix that resizes the embeddings once the model and the tokens exist, unless the old weights are in use."""
    root = re.split(r"\W", model)[0]
    if not (made := evidence.history.binding(root)) or re.search(_TAKES_THE_WEIGHTS, made.text):
        return None
    last = max(made, adding, key=lambda one: one.order)
    uses = [one for one in evidence.history.statements[made.order :] if root in one.names]
    is_too_late = any(re.search(_TAKES_THE_WEIGHTS, one.text) for one in uses if one.order < last.order)
    is_undone = any(one.calls("resize_token_embeddings|load_state_dict") for one in uses if one.order > last.order)
    return None if is_too_late or is_undone else edits.followed_by(last, code)


@cause
def tokenizer_of_another_checkpoint(evidence: Evidence) -> Advice | None:
    """A tokenizer that was loaded with added tokens which the model lacks"""
    found = tokenizer_for(evidence)
    if not found or evidence.finding.value not in found[1].added_tokens_decoder:
        return None
    name, tokenizer = found
    token = tokenizer.convert_ids_to_tokens(evidence.finding.value)
    text = f"`{name}` has the extra token `{token}`, and the model has no row for it."
    resize = f"you will train the new tokens yourself, call `resize_token_embeddings(len({name}))`"
    if checkpoint_of_model(evidence) in ("", str(tokenizer.name_or_path)):
        return Advice(f"{text} Keep it out of your text and your padding. Or, if {resize}.")
    return Advice(
        f"{text} They were loaded from different checkpoints, perhaps a base model and its chat version. Load both "
        f"from the same checkpoint. Only if {resize} instead."
    )


@cause
def pad_token_outside_vocabulary(evidence: Evidence) -> Advice | None:
    """A `pad_token_id` that the model has no row for"""
    if len(evidence.bad) != 1 or not is_token_table(evidence):
        return None
    model, value = running_model(evidence)[1], evidence.bad[0]
    configured = [getattr(getattr(model, part, None), "pad_token_id", None) for part in ("generation_config", "config")]
    if value not in configured and not evidence.mentions(rf"pad_token_id ?= ?{value}\b"):
        return None
    use = "`generate` puts it in each row that has finished" if evidence.site.is_generating else "It is used as padding"
    return Advice(
        f"`pad_token_id` is {value}, which is not a token of this model. {use}. Set "
        "`generation_config.pad_token_id` and `config.pad_token_id` to a real token, such as `eos_token_id`.",
        guess=not (evidence.site.is_generating and evidence.finding.shape and evidence.finding.shape[-1] == 1),
    )


@cause
def token_types_not_in_model(evidence: Evidence) -> Advice | None:
    """`token_type_ids` beyond `type_vocab_size`"""
    if not (is_running(evidence, "token_type_embeddings") and evidence.bad and 0 < evidence.bad[-1] < 10):
        return None
    return Advice(
        f"This model has `type_vocab_size={evidence.size}`, but `token_type_ids` holds {evidence.bad[-1]}. Use the "
        "model's own tokenizer, or leave `token_type_ids` out.",
        guess=False,
    )


@cause
def layout_boxes(evidence: Evidence) -> Advice | None:
    """LayoutLM boxes in pixels, or inside out"""
    if not is_running(evidence, *(f"{axis}_position_embeddings" for axis in "xyhw")) or not evidence.bad:
        return None
    if evidence.bad[0] < 0:
        return Advice("A box has a negative coordinate or size. `bbox` must be (left, top, right, bottom), 0 to 1000.")
    return Advice(
        f"`bbox` holds {evidence.bad[-1]}, but this model takes boxes scaled to 0 to 1000, so these are probably "
        "pixels. Where you make the boxes, multiply by 1000 and divide by that page's width or height."
    )
