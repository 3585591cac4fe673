"""What a cause may look at."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any

from torch import Tensor, nn

from ..program import OUR_FOLDER
from ..report import Finding, Fix
from ..rules import Requirement
from ..rules.pieces import PIECE, compact, to_host
from ..rules.sites import MODULE_CALL, TORCH_FOLDER, Site, line_of
from ..rules.tally import Tally
from .names import Holder, Layout, Placement, Scope, find_holder, place_module

_CLASS_OPS = ("nll_loss", "nll_loss_backward", "multi_margin_loss", "one_hot")


def same_values(tensor: Tensor, values: Tensor) -> bool:
    own, values = to_host(tensor).to(values.dtype).flatten(), values.flatten()
    return bool(((own == values) | ((own != own) & (values != values))).all())


@dataclass
class Evidence:
    finding: Finding
    site: Site
    frames: Sequence[FrameType] = ()
    """Innermost first. The recorder has none: it reports long after the call."""
    requirement: Requirement | None = None
    layout: Layout | None = None
    values: Tensor | None = None
    """A host copy of the checked tensor, unless it was too large to record."""
    summary: Tally | None = None
    """What is known of a tensor that was too large to record."""
    population: Tally | None = None
    """The same field of the whole dataset, where that is known."""
    readable: Callable[[Tensor], bool] = lambda tensor: True
    """Whether the values of one of the user's tensors can be read, and are real."""

    @property
    def namespace(self) -> dict[str, Any]:
        return self.site.program.namespace

    @cached_property
    def source(self) -> str:
        """The code of every cell that has run, oldest first, without comments."""
        return self.site.program.source

    @cached_property
    def module(self) -> nn.Module | None:
        return self.site.module() if self.site.module else None

    @cached_property
    def placement(self) -> Placement | None:
        running = [frame.f_locals["self"] for frame in self.frames if frame.f_code is MODULE_CALL]
        return None if self.module is None else place_module(self.module, self.namespace, running)

    @cached_property
    def scopes(self) -> list[Scope]:
        """The notebook's variables, then those of the user's functions, then those of libraries."""
        scopes = [Scope(self.namespace, self.site.lines[-1] if self.site.lines else None)]
        for frame in reversed(self.frames):
            ours_or_torchs = frame.f_code.co_filename.startswith((OUR_FOLDER, TORCH_FOLDER))
            if frame.f_code.co_name != "<module>" and not ours_or_torchs:
                scopes.append(Scope(frame.f_locals, line_of(frame) if self.site.program.runs_in(frame) else None))
        return scopes

    @cached_property
    def holder(self) -> Holder | None:
        if self.layout is None:
            return None
        shape = self.layout.shape if self.finding.shape is None else self.finding.shape
        first = self.finding.position or [0] * len(shape)
        return find_holder(self.scopes, self.layout, shape, first, self._has_same_values)

    def _has_same_values(self, tensor: Tensor) -> bool:
        values = self.values
        if values is None or tensor.numel() != values.numel() or not self.readable(tensor):
            return False
        if values.numel() > max(PIECE, compact(values).numel()):
            return False  # comparing would spell out an expanded index, which can take gigabytes
        # A single number equals too many things by chance.
        alike = values.numel() > 1 and tensor.is_floating_point() == values.is_floating_point()
        return alike and same_values(tensor, values)

    @property
    def name(self) -> str:
        """The tensor, for use in a sentence."""
        return f"`{self.holder.name}`" if self.holder else f"the {self.finding.argument}"

    @property
    def size(self) -> int:
        """The number of rows or classes."""
        assert self.requirement
        return int(self.requirement.high) + 1

    @cached_property
    def tally(self) -> Tally | None:
        """Of the checked tensor, or of its whole dataset where that is known."""
        if self.population or self.values is None or self.requirement is None:
            return self.population or self.summary
        return Tally.of(self.values, self.requirement)

    @cached_property
    def counts(self) -> dict[int, int]:
        """How often each whole number occurs, in ascending order. Empty if that is not known."""
        return (self.tally and self.tally.counts) or {}

    @cached_property
    def distinct(self) -> list[int]:
        """The sorted values of an index, less the one that its loss ignores. Empty if they are not all known."""
        ignored = self.requirement and self.requirement.ignore
        return [value for value in self.counts if value != ignored] if self.finding.kind == "index" else []

    @cached_property
    def bad(self) -> list[int]:
        """The sorted values of an index that are out of range. They may be known where `distinct` is not."""
        rule = self.requirement
        if not (rule and self.tally and self.finding.kind == "index"):
            return []
        return [value for value in self.tally.illegal or () if not rule.low <= value <= rule.high]

    @property
    def is_label(self) -> bool:
        return self.finding.op in _CLASS_OPS and bool(self.bad)

    @property
    def is_lookup(self) -> bool:
        return self.finding.op in ("embedding", "embedding_bag", "embedding_renorm") and bool(self.bad)

    def last_assignment(self) -> str:
        """The newest statement in the notebook that sets the holder."""
        if not self.holder:
            return ""
        statements = re.findall(rf"(?m)^\s*({re.escape(self.holder.name)}\s*[-+*/]?=(?!=).*)$", self.source)
        return statements[-1] if statements else ""

    def reassign(self, expression: str) -> Fix | None:
        """A fix that gives the holder a new value. `{0}` in the expression is its name."""
        holder = self.holder
        if not (holder and holder.line and holder.line.text):
            return None
        root = re.split(r"\W", holder.name)[0]
        if not re.search(rf"\b{root}\b", holder.line.text) or re.search(r"\]\[\d+\]$|\.tensors\[", holder.name):
            return None  # the line uses some other variable, or the holder may be inside a tuple
        if any(isinstance(scope.variables.get(root), tuple) for scope in self.scopes):
            return None
        return Fix(f"{holder.name} = {expression.format(holder.name)}", holder.line.text)

    def before_cell_line(self, code: str) -> Fix | None:
        """A fix in terms of the notebook's variables, which goes above the cell's own line."""
        line = self.site.lines[-1].text if self.site.lines else None
        if "torch." in code and "torch" not in self.namespace:
            code = "import torch; " + code
        return Fix(code, line) if line else None
