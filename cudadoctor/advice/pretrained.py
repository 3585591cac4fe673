"""Finds transformers models and tokenizers. There are none until the user has imported it."""

from __future__ import annotations

import re
import sys
from typing import Any

from torch import nn

from .evidence import Evidence
from .names import instances, module_expression


def _class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"transformers.{module}"), name, None)


def running_model(evidence: Evidence) -> tuple[str | None, Any]:
    """The outermost transformers model around the running module, and its name in the notebook."""
    pretrained, placement = _class("modeling_utils", "PreTrainedModel"), evidence.placement
    if pretrained and placement:
        for path, member in placement.root.named_modules():
            if isinstance(member, pretrained) and any(one is evidence.module for one in member.modules()):
                return placement.root_name and module_expression(placement.root_name, path), member
    return None, None


def is_in_model(evidence: Evidence) -> bool:
    return running_model(evidence)[1] is not None


def classifier(evidence: Evidence) -> tuple[str, Any] | None:
    """The one model with as many labels as the op has classes, and the variable that leads to it.

    Its loss is a temporary module, which belongs to no model.
    """
    pretrained, found = _class("modeling_utils", "PreTrainedModel"), dict[int, tuple[str, Any]]()
    for name, root in instances(evidence.namespace, nn.Module, depth=1) if pretrained else ():
        for model in root.modules():
            if isinstance(model, pretrained) and "Classification" in type(model).__name__:
                found.setdefault(id(model), (re.split(r"\W", name)[0], model))
    fitting = [one for one in found.values() if one[1].config.num_labels == evidence.size]
    return fitting[0] if len(fitting) == 1 else None


def has_adapters(model: nn.Module) -> bool:
    """Whether PEFT has changed it, and so frozen the rest."""
    return any(type(one).__module__.startswith("peft.") for one in model.modules())


def is_tokenizer(value: Any) -> bool:
    base = _class("tokenization_utils_base", "PreTrainedTokenizerBase")
    return bool(base) and issubclass(type(value), base)


def is_running(evidence: Evidence, *names: str) -> bool:
    """Whether the index went into a module whose path ends in one of these."""
    return evidence.finding.kind == "index" and (evidence.finding.module or "").endswith(names)


def is_token_table(evidence: Evidence) -> bool:
    model = running_model(evidence)[1]
    return model is not None and any(one is evidence.module for one in model.get_input_embeddings().modules())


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
    is_for_tokens = is_token_table(evidence) if is_in_model(evidence) else evidence.size == tokenizer.vocab_size
    return (name, tokenizer) if is_for_tokens else None
