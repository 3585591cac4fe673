"""Whether a model's last layer is too narrow for the labels, and how to widen it."""

from __future__ import annotations

from torch import nn

from .evidence import Evidence
from .names import module_expression


def classes_needed(evidence: Evidence) -> int | None:
    """How many outputs the labels ask for, if they count from 0 with few gaps."""
    if not evidence.is_label or evidence.distinct[:1] != [0] or evidence.finding.op == "one_hot":
        return None
    needed = evidence.distinct[-1] + 1
    return needed if needed <= max(2 * evidence.size, 2 * len(evidence.distinct)) else None


def wider_head(name: str, model: nn.Module, classes: int, needed: int) -> str | None:
    """Code that replaces the model's last layer, if that has `classes` outputs."""
    layers = [entry for entry in model.named_modules() if isinstance(entry[1], (nn.Linear, nn.Conv2d))]
    if not layers:
        return None
    path, layer = layers[-1]
    if layer.weight.shape[0] != classes:
        return None
    head = module_expression(name, path)
    if isinstance(layer, nn.Linear):
        build = f"Linear({layer.in_features}, {needed})"
    else:
        build = f"Conv2d({layer.in_channels}, {needed}, {layer.kernel_size}, {layer.stride}, {layer.padding!r})"
    return f"{head} = torch.nn.{build}.to({head}.weight.device)"
