"""What a cause may look at."""

from __future__ import annotations

import ast
import copy
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from ..places import Cell
from ..program import OUR_FOLDER, Script, is_library
from ..report import Finding
from ..rules import Requirement
from ..rules.pieces import PIECE, compact, to_host
from ..rules.sites import MODULE_CALL, TORCH_FOLDER, Site, line_of
from ..rules.tally import Tally
from ..trails import Codebase, Link, Spot, line_at, lines_that_set, link_to
from .facts import Fact, HeldSize, MadeSize, Passed, Population
from .history import History, Statement
from .limits import Limit, limit_of
from .names import Holder, Layout, Placement, Scope, find_holder, instances, module_expression, place_module
from .outline import Outline

_CLASS_OPS = ("nll_loss", "nll_loss_backward", "multi_margin_loss")
_JUDGES = re.compile(r"loss|metric|dice|iou|accuracy", re.I)
_SELECTION = re.compile(r"[\w)\]]\[(?!'|:, )")  # of rows, and not of a column
_CHANGES_IN_PLACE = re.compile(r"[\]\w] [-+*/%]?= |[a-z]_\(")
_MOST_MAKERS = 3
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
    population: Population | None = None
    column: str | None = None
    """The variable that holds those values, if one does."""
    is_replay: bool = False
    readable: Callable[[Tensor], bool] = lambda tensor: True
    """Whether the values of one of the user's tensors can be read, and are real."""

    # What only a replay knows.
    replayed: Sequence[Cell] = ()
    size_origin: MadeSize | HeldSize | None = None
    value_links: Sequence[Link] = ()
    facts: set[Fact] = field(default_factory=set)
    made_in: Sequence[CodeType] = ()
    """The functions that were running where the value's trail ends, if an op made the value there."""
    column_made_at: Spot | None = None
    """The user's instruction that last wrote that variable."""
    passed: Sequence[Passed] = ()
    has_census: bool = False
    """Whether the advice may be given again, from the other samples too. Those of a stream are only counted."""

    def with_population(self, population: Population) -> Evidence:
        """The same evidence, with the values of all the samples. What it has read of the frames is kept."""
        whole = copy.copy(self)
        whole.population = population
        for name in ("maker", "_column_maker", "tally", "counts", "distinct", "bad"):
            vars(whole).pop(name, None)
        return whole

    @cached_property
    def codebase(self) -> Codebase:
        return Codebase(self.site.program, self.replayed)

    @cached_property
    def limit(self) -> Limit:
        return limit_of(self)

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
    def objects(self) -> list[tuple[str, Any]]:
        """What the user's variables lead to, each with its expression. In each scope, the shortest come first."""
        own = (scope for scope in self.scopes if not scope.library_frame)
        return [entry for scope in own for entry in instances(scope.variables, object, depth=3)]

    @cached_property
    def tensors(self) -> list[tuple[str, Tensor]]:
        """The tensors among those, and the buffers of the models."""
        found = [(name, one) for name, one in self.objects if issubclass(type(one), Tensor)]
        models = ((name, one) for name, one in self.objects if issubclass(type(one), nn.Module))
        found += [(module_expression(name, path), one) for name, model in models for path, one in model.named_buffers()]
        return sorted(found, key=lambda entry: len(re.findall(r"[.\[]", entry[0])))

    @cached_property
    def history(self) -> History:
        if self._outline:
            return self._outline.history(self.codebase.files)
        failing = self.site.lines[-1] if self.site.lines else None
        return History.of_cells(self.site.program.cells, failing, self.codebase.files)

    def statement_at(self, link: Link) -> Statement | None:
        """The user's statement that a step of a trail quotes, if that is still as the step has it."""
        cells = self.codebase.cells
        code = cells[link.cell] if link.cell is not None and link.cell < len(cells) else None
        code = code or (self.codebase.of(link.file) if link.file else None)
        if not (code and link.span and code.step("", link.span[0]).line == link.step.line):
            return None
        return self.history.statement_at(code, link.span[0], link.span[1] or None)

    def lines_that_made(self, expression: str) -> list[Link]:
        """The last statements that gave a variable its values, newest first. An attribute's are found by name."""
        root, *fields = re.findall(r"[A-Za-z_]\w*", expression)
        if fields and 0 < len(matches := lines_that_set(fields[-1], self.codebase)) <= _MOST_MAKERS:
            return [link_to(one.code, f"This line sets something named `{fields[-1]}`.", one.node) for one in matches]
        links: list[Link] = []
        failing = self.history.failing
        for one in reversed(self.history.statements[: failing.order if failing else None]):
            is_set = root in one.binds and not one.is_definition
            if is_set or (root in one.changes and _CHANGES_IN_PLACE.search(one.text)):
                code = (
                    self.codebase.of(one.source.file) if one.source.file else self.codebase.cells[one.source.cell or 0]
                )
                text = f"This line {'may have changed' if one.is_nested else 'set' if is_set else 'changed'} `{root}`."
                links += [link_to(code, text, one.node)] if code else []
                if is_set and root not in one.names and not one.is_nested:
                    break
        return links[:_MOST_MAKERS]

    @cached_property
    def upstream(self) -> list[Statement]:
        """The failing statement, and each that has had a part in what it reads, oldest first."""
        if running := self.history.running:
            found = {one for statement in running for one in self.history.behind(statement.names, statement.order)}
            found.update(running)
        else:
            words = (word for line in self.site.lines for word in re.findall(r"\w+", line.text or ""))
            found = set(self.history.behind(words))
        return sorted(found.union(self.on_the_trail), key=lambda one: (one.order, not one.is_definition))

    @cached_property
    def on_the_trail(self) -> list[Statement]:
        """The user's statements that the value has come through, newest first."""
        return list(filter(None, map(self.statement_at, self.value_links)))

    def mentions(self, pattern: str) -> Statement | None:
        """The newest statement upstream that has this pattern."""
        return next((one for one in reversed(self.upstream) if re.search(pattern, one.text)), None)

    @property
    def variable(self) -> str | None:
        """The notebook's variable that has all the values that are known."""
        holder = self.holder
        if self.population and not self.column and self._column_maker:
            return next(iter(self._column_maker.binds))
        if self.population or not holder or self.namespace.get(holder.name) is not holder.tensor:
            return self.column
        return holder.name if holder.tensor.numel() == math.prod(self.finding.shape or ()) else None

    @cached_property
    def maker(self) -> Statement | None:
        """The statement that made that variable, if it ran once and took nothing from the variable itself."""
        name, failing = self.variable, self.history.failing
        if self.population and not self.column:
            return self._column_maker
        maker = self.history.binding(name, failing.order if failing else None) if name else None
        while name and maker and _MOVE.fullmatch(maker.text):
            maker = self.history.binding(name, maker.order)
        return maker if maker and not maker.is_nested and maker.binds == {name} and name not in maker.names else None

    @cached_property
    def _column_maker(self) -> Statement | None:
        """The statement of a helper that made that field for all the data, and gave it a name."""
        spot = self.column_made_at
        links = line_at(self.codebase, spot, "") if spot else []
        maker = self.statement_at(links[0]) if links else None
        node = maker and maker.node
        if not (maker and isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and links[0].span):
            return None
        is_its_value = (node.value.end_lineno, node.value.end_col_offset) == links[0].span[2:]
        return maker if is_its_value and len(maker.binds) == 1 and maker.binds.isdisjoint(maker.names) else None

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
    def how_to_see_more(self) -> str:
        """A sentence for advice that rests on one batch, on a card that no replay has made."""
        if self.is_whole or self.is_replay:
            return ""
        return f" {self.site.program.check_command} follows the value back, and looks at the other samples."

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
        return f"`{self.holder.name}`" if self.holder else f"the {self.finding.argument or 'tensor'}"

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
        """The values of the checked tensor, or of all the samples where that is known."""
        return self.population.tally if self.population else self.own_tally

    @cached_property
    def own_tally(self) -> Tally | None:
        """The values of the checked tensor alone."""
        if self.values is None or self.requirement is None:
            return self.summary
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
