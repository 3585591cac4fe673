"""What a cause may look at."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any

from torch import Tensor, nn

from ..program import OUR_FOLDER, Script, is_library
from ..report import Finding
from ..rules import Requirement
from ..rules.pieces import PIECE, compact, to_host
from ..rules.sites import MODULE_CALL, TORCH_FOLDER, Site, line_of
from ..rules.tally import Tally
from .history import History, Statement
from .names import Holder, Layout, Placement, Scope, find_holder, place_module
from .scripts import Outline

_CLASS_OPS = ("nll_loss", "nll_loss_backward", "multi_margin_loss")
_JUDGES = re.compile(r"loss|metric|dice|iou|accuracy", re.I)
_SELECTION = re.compile(r"[\w)\]]\[(?!'|:, )")  # of rows, and not of a column
_MOVE = re.compile(r"(\w+) = \1(\.(to|cuda|long|contiguous)\([^()]*\))+")


def same_values(tensor: Tensor, values: Tensor) -> bool:
    own, values = to_host(tensor).to(values.dtype).flatten(), values.flatten()
    return bool(((own == values) | ((own != own) & (values != values))).all())


@dataclass
class Evidence:
    """A finding, with all that is known of its values and of the program around it."""

    finding: Finding
    site: Site
    frames: Sequence[FrameType] = ()
    """Innermost first. The recorder reports long after the call, so it has only those that are still running."""
    requirement: Requirement | None = None
    layout: Layout | None = None
    values: Tensor | None = None
    """A host copy of the checked tensor, unless it was too large to record."""
    summary: Tally | None = None
    """What is known of a tensor that was too large to record."""
    population: Tally | None = None
    """The same field of the whole dataset, where that is known."""
    column: str | None = None
    """The variable that holds that field, if one does."""
    is_replay: bool = False
    readable: Callable[[Tensor], bool] = lambda tensor: True
    """Whether the values of one of the user's tensors can be read, and are real."""

    @cached_property
    def _outline(self) -> Outline | None:
        program = self.site.program
        return Outline(program, self.frames, self.site.lines) if isinstance(program, Script) else None

    @property
    def namespace(self) -> dict[str, Any]:
        return (self._outline or self.site.program).namespace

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
                line = line_of(frame) if self.site.program.runs_in(frame) else None
                scopes.append(Scope(frame.f_locals, line, frame if is_library(frame.f_code.co_filename) else None))
        return scopes

    @cached_property
    def history(self) -> History:
        if self._outline:
            return self._outline.history()
        return History.of_cells(self.site.program.cells, self.site.lines[-1].text if self.site.lines else None)

    @cached_property
    def upstream(self) -> list[Statement]:
        """The failing statement, and each that has had a part in what it reads, oldest first."""
        if running := self.history.running:
            found = {one for statement in running for one in self.history.behind(statement.names, statement.order)}
            return sorted(found.union(running), key=lambda one: one.order)
        return self.history.behind(word for line in self.site.lines for word in re.findall(r"\w+", line.text or ""))

    def mentions(self, pattern: str) -> Statement | None:
        """The newest statement upstream that has this pattern."""
        return next((one for one in reversed(self.upstream) if re.search(pattern, one.text)), None)

    @property
    def variable(self) -> str | None:
        """The notebook's variable that has all the values that are known."""
        holder = self.holder
        if self.population or not holder or self.namespace.get(holder.name) is not holder.tensor:
            return self.column
        return holder.name if holder.tensor.numel() == math.prod(self.finding.shape or ()) else None

    @cached_property
    def maker(self) -> Statement | None:
        """The statement that made that variable, if it ran once and took nothing from the variable itself."""
        name, failing = self.variable, self.history.failing
        maker = self.history.binding(name, failing.order if failing else None) if name else None
        while name and maker and _MOVE.fullmatch(maker.text):
            maker = self.history.binding(name, maker.order)
        return maker if maker and not maker.is_nested and maker.binds == {name} and name not in maker.names else None

    @property
    def is_whole(self) -> bool:
        """Whether the values that are known are all the data, and not one batch of it."""
        if self.population:
            return True
        is_a_batch = (
            self.finding.sample or (self.finding.batch and self.finding.epoch) or self.mentions(r"\bnext\(|[Ll]oader")
        )
        return bool(self.maker and not is_a_batch and not _SELECTION.search(self.maker.text))

    @property
    def how_to_tell(self) -> str:
        """A sentence for advice that rests on one batch."""
        if self.is_whole:
            return ""
        if not self.is_replay:
            return f" {self.site.program.check_command} reads the whole dataset, and can tell."
        return " With `--all`, the replay reads every sample and can tell." if self.finding.sample else ""

    @property
    def holder(self) -> Holder | None:
        """The user's own variable with these values."""
        return None if self.any_holder is None or self.any_holder.library_frame else self.any_holder

    @cached_property
    def any_holder(self) -> Holder | None:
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
    def is_about_lengths(self) -> bool:
        """Whether the values say how long groups are, or where they end. No cause that speaks of rows fits those."""
        rule = self.requirement
        return rule is not None and self.finding.kind == "index" and (rule.ascending or rule.high == math.inf)

    @property
    def size(self) -> int:
        """The number of rows or classes."""
        assert self.requirement
        return int(self.requirement.high) + 1

    @cached_property
    def tally(self) -> Tally | None:
        """The values of the checked tensor, or of its whole dataset where that is known."""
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
        """Whether the bad values are class labels.

        `one_hot` also encodes features, so it counts only for a mask, or inside a loss or a metric.
        """
        if self.finding.op != "one_hot":
            return self.finding.op in _CLASS_OPS and bool(self.bad)
        running = [type(self.module).__name__, type(self.module).__module__, self.finding.line or ""]
        running += [line.code.co_name for line in self.site.lines]
        return bool(self.bad) and (len(self.finding.shape or ()) > 2 or any(map(_JUDGES.search, running)))

    @property
    def is_lookup(self) -> bool:
        return self.finding.op in ("embedding", "embedding_bag", "embedding_renorm") and bool(self.bad)
