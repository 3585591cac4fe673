"""Recognising position ids, and cutting a sequence to fit them."""

from __future__ import annotations

import re

from torch import Tensor

from ..report import Fix
from .evidence import Evidence
from .names import instances, public


def first_position(evidence: Evidence) -> int | None:
    """Where the index counts from, if it counts up along a sequence and runs off the table's end."""
    values, position = evidence.values, evidence.finding.position
    if values is None or not position or evidence.finding.value != evidence.size:
        return None
    values = values.reshape(evidence.finding.shape or ())
    for axis in reversed(range(len(position))):
        run = values.movedim(axis, -1)[(*position[:axis], *position[axis + 1 :])][: position[axis] + 1]
        start = int(run[0])
        if len(run) > 2 and 0 <= start <= 2 and run.tolist() == list(range(start, evidence.size + 1)):
            return start
    return None


def truncation(evidence: Evidence, length: int, limit: int) -> Fix | None:
    """Cut each variable on the user's line whose sequences have this length."""
    for scope in evidence.scopes:
        if not (scope.line and scope.line.text):
            continue
        words = set(re.findall(r"(?<![.\w])\w+\b(?!\s*=[^=])", scope.line.text))
        mentioned = {name: value for name, value in public(scope.variables) if name in words}
        long = [
            name
            for name, tensor in instances(mentioned, Tensor, depth=1)
            if tensor.shape[1:2] == (length,) and not re.search(r"\[\d+\]$|\.", name)
        ]
        if long:
            return Fix("; ".join(f"{name} = {name}[:, :{limit}]" for name in long), scope.line.text)
    return None
