"""The statements that have run, and which of them a value came from. Nothing here runs any."""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..masking import masked
from ..program import short_path
from ..rules.sites import Line
from ..trails import Code, syntax

_LONGEST_QUOTE = 60


class Source(NamedTuple):
    """A cell, or a script's `file`."""

    name: str
    lines: list[str]
    file: str | None = None
    cell: int | None = None


class RunningFunction(NamedTuple):
    """A function of a script that is running, or its top level."""

    first_line: int
    """Of its definition."""
    line: int
    is_direct: bool
    """Whether the one before called it, and not a library, which may do so many times."""


@dataclasses.dataclass(eq=False)
class Statement:
    """One run of a simple statement, a loop's header, or a whole definition."""

    node: ast.stmt
    source: Source
    order: int
    is_nested: bool
    """Whether it is in a loop, a branch or the like, and so may have run any number of times."""

    @property
    def lines(self) -> list[str]:
        """All the lines of its cell or script."""
        return self.source.lines

    def place_of(self, line: int) -> str:
        return f"{self.source.name}, line {line}" if self.source.file else self.source.name

    @property
    def span(self) -> range:
        """The numbers of its own lines, which leave out a loop's body."""
        last = self.node.iter if isinstance(self.node, ast.For) else self.node
        return range(self.node.lineno, (last.end_lineno or last.lineno) + 1)

    @functools.cached_property
    def parts(self) -> list[ast.AST]:
        node = self.node
        return [
            part
            for top in ([node.target, node.iter] if isinstance(node, ast.For) else [node])
            for part in ast.walk(top)
        ]

    @functools.cached_property
    def names(self) -> set[str]:
        """The names that it reads."""
        changed = {part.id for part in self.parts if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Store)}
        return changed | (self.binds if isinstance(self.node, ast.AugAssign) else set())

    @functools.cached_property
    def binds(self) -> set[str]:
        if isinstance(self.node, syntax.DEFINITIONS):
            return {self.node.name}
        hidden = {
            id(one) for part in self.parts if isinstance(part, ast.comprehension) for one in ast.walk(part.target)
        }
        stores = (part for part in self.parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store))
        return {part.id for part in stores if id(part) not in hidden}

    @functools.cached_property
    def changes(self) -> set[str]:
        """The variables that it stores into, or calls a method of for the effect."""
        node = self.node
        if (
            isinstance(node, ast.Expr)
            and isinstance(node.value, ast.Call)
            and isinstance(node.value.func, ast.Attribute)
        ):
            return {root_of(node.value.func)}
        stores = (part for part in self.parts if isinstance(part, (ast.Subscript, ast.Attribute)))
        return set() if self.is_definition else {root_of(part) for part in stores if isinstance(part.ctx, ast.Store)}

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, syntax.DEFINITIONS)

    @functools.cached_property
    def text(self) -> str:
        node = self.node
        return (
            f"for {ast.unparse(node.target)} in {ast.unparse(node.iter)}"
            if isinstance(node, ast.For)
            else ast.unparse(node)
        )

    def calls(self, pattern: str) -> list[ast.Call]:
        """The calls whose function, as it is written, ends in this pattern."""
        calls = (part for part in self.parts if isinstance(part, ast.Call))
        return [call for call in calls if re.search(rf"(?<!\w)(?:{pattern})$", ast.unparse(call.func))]

    def mention(self, pattern: str = "") -> str:
        """A quote for use in a sentence: its first line that has this pattern, and where that is."""
        own = self.lines[self.node.lineno - 1 : self.node.end_lineno]
        line = next((line for line in own if re.search(pattern, line)), own[0]).strip().replace("`", "'")
        line = masked(line if self.is_definition or len(own) > 1 or ";" not in line else self.text)
        quote = line if len(line) <= _LONGEST_QUOTE else line[: _LONGEST_QUOTE - 1] + "…"
        return f"`{quote}` ({self.place_of(self.node.lineno)})"


def root_of(node: ast.AST) -> str:
    """The variable that an expression such as `a.b[0].c()` starts from."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


class History:
    """The statements that have run, oldest first."""

    def __init__(self, imported: Iterable[Code]) -> None:
        """It starts with the functions and classes of the user's files that have been imported."""
        self.statements: list[Statement] = []
        self.running: list[Statement] = []
        """The statement that failed, after those that called its function."""
        for code in imported:
            source = Source(short_path(code.file or ""), code.lines, code.file)
            for node in code.tree.body:
                if isinstance(node, syntax.DEFINITIONS):
                    self.statements.append(Statement(node, source, len(self.statements), is_nested=False))

    @classmethod
    def of_cells(cls, cells: list[str], failing: Line | None, imported: Iterable[Code]) -> History:
        """A notebook's history. The last cell has run only as far as the statement that holds the failing line."""
        history = cls(imported)
        for number, code in enumerate(cells):
            is_last = number == len(cells) - 1
            source = Source("the cell that failed" if is_last else f"cell {number}", code.split("\n"), cell=number)
            failed_at = _number_in(source, failing) if is_last and failing else None
            for node, is_nested in _flattened(syntax.parsed(code).body, is_nested=False):
                one = Statement(node, source, len(history.statements), is_nested)
                if not one.is_definition and failed_at in one.span:
                    history.running = [one]
                elif history.running:
                    break
                history.statements.append(one)
        return history

    @classmethod
    def of_script(cls, file: str, code: str, calls: Sequence[RunningFunction], imported: Iterable[Code]) -> History:
        """The body of each running function, such as `main`, follows the statement that called it."""
        history = cls(one for one in imported if one.file != file)
        source = Source(short_path(file), code.split("\n"), file)
        top_level = syntax.parsed(code).body
        nodes = (node for statement in top_level for node in ast.walk(statement))
        functions = {syntax.first_line_of(node): node for node in nodes if isinstance(node, syntax.Function)}
        entered = [functions.get(call.first_line) for call in calls[1:]]

        def add(body: list[ast.stmt], as_far_as: int, is_nested: bool) -> None:
            for node, nested in _flattened(body, is_nested):
                if node.lineno <= as_far_as and node not in entered:
                    history.statements.append(one := Statement(node, source, len(history.statements), nested))
                    history.running += [one] if as_far_as in one.span and not one.is_definition else []

        add(top_level, calls[0].line, is_nested=False)
        for call, function in zip(calls[1:], entered):
            if function is None:  # such as a lambda
                break
            runs_once = call.is_direct and history.failing and not history.failing.is_nested
            add(function.body, call.line, is_nested=not runs_once)
        return history

    @property
    def failing(self) -> Statement | None:
        return self.running[-1] if self.running else None

    def statement_at(self, code: Code, line: int, column: int | None) -> Statement | None:
        """The innermost statement at a place in the user's code, even if that is inside a function."""
        *outer, node = path = syntax.around(code.tree, line, column)
        if not outer:
            return None
        own = [one for one in self.statements if (one.source.file, one.source.cell) == (code.file, code.number)]
        if known := next((one for one in own if one.node is node), None):
            return known
        holder = next((one for one in own if one.node in path), None)
        source = own[0].source if own else Source(short_path(code.file or ""), code.lines, code.file)
        blocks = (one for one in outer[1:] if not isinstance(one, syntax.DEFINITIONS))
        return Statement(node, source, holder.order if holder else 0, not all(map(syntax.runs_once, blocks)))

    def binding(self, name: str, before: int | None = None) -> Statement | None:
        return next((one for one in reversed(self.statements[:before]) if name in one.binds), None)

    def behind(self, names: Iterable[str], before: int | None = None) -> list[Statement]:
        """Each statement that has had a part in the values of these variables, oldest first."""
        found, waiting = set(), [(name, before) for name in names]
        while waiting:
            name, before = waiting.pop()
            for one in reversed(self.statements[:before]):
                if name in one.binds | one.changes and one not in found:
                    found.add(one)
                    # A function reads its globals when it is called.
                    waiting += [(read, None if one.is_definition else one.order) for read in one.names]
                if name in one.binds:
                    break
        return sorted(found, key=lambda one: one.order)


def _number_in(source: Source, line: Line) -> int | None:
    """The number of a line in a cell. The same text may be there twice, and IPython may have dropped lines above."""
    numbers = [at for at, text in enumerate(source.lines, 1) if text.strip() == line.text]
    return min(numbers, key=lambda at: abs(at - line.number), default=None)


def _flattened(body: list[ast.stmt], is_nested: bool) -> Iterator[tuple[ast.stmt, bool]]:
    for node in body:
        if isinstance(node, syntax.DEFINITIONS) or not hasattr(node, "body"):
            yield node, is_nested
            continue
        if isinstance(node, ast.For):
            yield node, True
        for part in ("body", "orelse", "finalbody"):
            yield from _flattened(getattr(node, part, []), is_nested or not syntax.runs_once(node))
