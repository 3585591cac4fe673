"""Follows an expression back through assignments and calls."""

from __future__ import annotations

import ast
import enum
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..report import Step
from . import calls, matches, syntax
from .codebase import Code, Codebase
from .stacks import Stack
from .syntax import Assignment, Variable

_MOST_USES = 40
_MOST_CHOICES = 2
_MOST_REMOVED = 2
_LONGEST_QUOTE = 50
_COUNTS_THINGS = re.compile(r"class|label|categor|vocab|token|user|item|output", re.I)


class Way(str, enum.Enum):
    """How a line bears on the number. The values are part of the saved format."""

    IS_THE_NUMBER = "number"
    """Its expression gave this very number, and gives it to nothing else that is known."""
    SHARES_THE_NUMBER = "shared"
    LEADS_TO_IT = "leads"
    MAY_LEAD_TO_IT = "may lead"


class Link(NamedTuple):
    """One step of a trail, with what is needed to edit its line."""

    step: Step
    way: Way = Way.LEADS_TO_IT
    file: str | None = None
    cell: int | None = None
    """The number of its cell. With neither a cell nor a file, the line is not the user's to edit."""
    span: tuple[int, int, int, int] | None = None
    """Of its expression: the first line and column, and the last."""


class Use(NamedTuple):
    """An expression that has a part in the number."""

    code: Code
    node: ast.expr
    depth: int | None
    """The place in the stack of the frame that ran it, if that is known."""
    way: Way = Way.IS_THE_NUMBER
    removed: int = 0
    """How many calculations lie between it and the number."""
    only_passes: bool = False
    """Whether it hands a parameter on under the same name, which is the first thing that a long trail leaves out."""

    def at_most(self, way: Way) -> Use:
        order = list(Way)
        return self._replace(way=max(self.way, way, key=order.index))

    @property
    def is_the_number(self) -> bool:
        return not self.removed

    def as_a_part(self) -> Use:
        return self.at_most(Way.LEADS_TO_IT)._replace(removed=self.removed + 1)


def link_to(code: Code, text: str, node: ast.expr | ast.stmt, way: Way = Way.LEADS_TO_IT) -> Link:
    span = node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0
    file = code.file if code.is_users else None
    return Link(code.step(text, node.lineno), way, file, code.number, span)


def quoted(node: ast.expr) -> str:
    text = ast.unparse(node).replace("`", "'")
    return f"`{text}`" if len(text) <= _LONGEST_QUOTE else "the expression on this line"


class Follower:
    """Finds the expressions behind one number, from the one that is nearest to its use."""

    def __init__(self, codebase: Codebase, stack: Stack, number: float) -> None:
        self._codebase = codebase
        self._stack = stack
        self._number = number
        self._seen: set[ast.expr] = set()
        self._matched: set[str] = set()

    def behind(self, use: Use) -> Iterator[tuple[str, Use]]:
        """Each expression behind this one, with a sentence that says how the two are tied."""
        self._seen.add(use.node)
        for text, earlier in self._just_behind(use._replace(only_passes=False)):
            if earlier.node not in self._seen and len(self._seen) < _MOST_USES and self._may_be(earlier):
                yield text, earlier
                yield from self.behind(earlier)

    def _may_be(self, use: Use) -> bool:
        """Whether the expression agrees with the number, as far as can be seen."""
        if isinstance(use.node, ast.Constant) and use.node.value is None:
            return False
        return not use.is_the_number or syntax.literal_number(use.node) in (None, self._number)

    def _just_behind(self, use: Use) -> Iterator[tuple[str, Use]]:
        node = syntax.without_casts(use.node)
        if (
            isinstance(node, ast.Call)
            and use.is_the_number
            and use.code.is_users
            and (own := self._returned(node, use))
        ):
            yield own
            return
        for variable in itertools.islice(syntax.variables_in(node), _MOST_CHOICES):
            part = use if variable.node is node else use.as_a_part()
            if part.removed <= _MOST_REMOVED:
                yield from self._field(variable, part) if variable.field else self._name(variable.root, part)

    def _returned(self, call: ast.Call, use: Use) -> tuple[str, Use] | None:
        name = syntax.called_name(call)
        found = matches.returns_of(name, self._codebase)
        if len(found) != 1:
            return None
        earlier = use.at_most(Way.MAY_LEAD_TO_IT)._replace(code=found[0].code, node=found[0].node, depth=None)
        return f"Your function named `{name}` returns {quoted(earlier.node)}.", earlier

    def _name(self, name: ast.Name, use: Use) -> Iterator[tuple[str, Use]]:
        code, path = use.code, use.code.path_to(name)
        function = next((one for one in reversed(path[:-1]) if isinstance(one, syntax.Function)), None)
        if code.is_users and not _COUNTS_THINGS.search(name.id) and self._reads_of(name.id, function, code) > 1:
            use = use.at_most(Way.SHARES_THE_NUMBER)
        found = [(code, one) for one in _down_to_a_certain(syntax.assignments_before(path, name.id))]
        is_parameter = function is not None and name.id in calls.parameters_of(function)
        if not (is_parameter or _ends_in_a_certain(found)):
            found += self._global_assignments(name.id, use, is_in_function=function is not None)
        yield from self._assigned(name.id, found, use)
        if _ends_in_a_certain(found):
            return
        if is_parameter:
            yield from self._passed(name.id, function, use.at_most(Way.LEADS_TO_IT) if found else use)
        elif not found:
            yield from self._by_name(name.id, use)

    def _field(self, variable: Variable, use: Use) -> Iterator[tuple[str, Use]]:
        assert variable.field
        target = ast.unparse(variable.node)
        before = syntax.assignments_before(use.code.path_to(variable.node), target)
        found = [(use.code, one) for one in _down_to_a_certain(before)]
        if _ends_in_a_certain(found):
            yield from self._assigned(target, found, use.at_most(Way.SHARES_THE_NUMBER))
        elif named := list(self._by_name(variable.field, use)):
            yield from named
        elif variable.root.id == "self":  # such as `self.hparams.width`, which a library has set from the parameter
            function = _scope_of(use.code, use.node)
            if isinstance(function, syntax.Function) and variable.field in calls.parameters_of(function):
                yield from self._passed(variable.field, function, use.at_most(Way.MAY_LEAD_TO_IT))
        elif use.code.is_users:
            yield from self._name(variable.root, use.as_a_part()._replace(removed=_MOST_REMOVED))

    def _assigned(self, target: str, found: list[tuple[Code, Assignment]], use: Use) -> Iterator[tuple[str, Use]]:
        choices = []
        for code, assignment in found:
            is_in_frame = code is use.code and _scope_of(code, assignment.value) is _scope_of(code, use.node)
            earlier = use if assignment.is_whole else use.as_a_part()
            choices.append(earlier._replace(code=code, node=assignment.value, depth=use.depth if is_in_frame else None))
        possible = list(filter(self._may_be, choices))
        is_known = len(possible) == 1 and _ends_in_a_certain(found)
        for earlier in possible[-_MOST_CHOICES:]:
            if is_known:
                yield f"`{target}` is set here.", earlier if len(found) == 1 else earlier.at_most(Way.LEADS_TO_IT)
            else:
                yield f"`{target}` may be set here.", earlier.at_most(Way.MAY_LEAD_TO_IT)

    def _global_assignments(self, name: str, use: Use, is_in_function: bool) -> list[tuple[Code, Assignment]]:
        """What may have set a global ahead of this use: at the top level that was running, or in earlier cells."""
        places: list[tuple[Code, Iterator[Assignment]]] = []
        running = use.code
        if is_in_function:
            top = self._stack[-1] if self._stack and self._stack[-1].code.co_name.startswith("<") else None
            code = top and self._codebase.at(top)
            if top and code and (code is use.code or (code.cell and use.code.cell)):
                running = code
                path = syntax.around(code.tree, top.span.line, top.span.column)
                places.append((code, syntax.assignments_before(path, name)))
            else:
                places.append((use.code, syntax.assignments_in(use.code.tree.body, name)))
        for cell in reversed(self._codebase.cells[: running.number or 0]):
            if name in cell.text:
                places.append((cell, syntax.assignments_in(cell.tree.body, name)))
        found: list[tuple[Code, Assignment]] = []
        for code, assignments in places:
            if not _ends_in_a_certain(found):
                found += [(code, one) for one in _down_to_a_certain(assignments)]
        return found

    def _passed(self, name: str, function: syntax.Function | None, use: Use) -> Iterator[tuple[str, Use]]:
        if use.depth is None or calls.function_at(self._codebase, self._stack, use.depth) is not function:
            return
        if not (given := calls.given_for(name, self._codebase, self._stack, use.depth)):
            return
        earlier = use._replace(code=given.code, node=given.node, depth=given.depth)
        if given.is_unpacked:
            yield f"`{name}` may be in {quoted(given.node)}.", earlier.as_a_part().at_most(Way.MAY_LEAD_TO_IT)
            yield from self._by_name(name, use)
        elif call := given.left_out_by:
            if self._may_be(earlier):
                yield f"This call gives no `{name}`.", Use(call.code, call.node, None, Way.LEADS_TO_IT, _MOST_REMOVED)
                yield f"So `{name}` has its default, {quoted(given.node)}.", earlier
        elif ast.unparse(given.node) == name:
            yield f"This call passes `{name}` on.", earlier._replace(only_passes=True)
        else:
            yield f"`{name}` is {quoted(given.node)} in this call.", earlier

    def _by_name(self, name: str, use: Use) -> Iterator[tuple[str, Use]]:
        if name in self._matched:
            return
        self._matched.add(name)
        guess = use.at_most(Way.MAY_LEAD_TO_IT)._replace(depth=None)
        found = []
        for match in matches.lines_that_set(name, self._codebase):
            earlier = (guess if match.is_whole else guess.as_a_part())._replace(code=match.code, node=match.node)
            if match.option:  # the command line decides, so nothing on the line is worth following
                found.append(
                    (f"`{match.option}` is an option of your script.", earlier._replace(removed=_MOST_REMOVED))
                )
            elif self._may_be(earlier) and match.node not in self._seen:
                found.append((f"This line sets something named `{name}`.", earlier))
        written = [entry for entry in found if syntax.literal_number(entry[1].node) == self._number]
        options = [entry for entry in found if syntax.called_name(entry[1].node) in matches.DEFINE_OPTIONS]
        beside = [entry for entry in found if entry[1].code is use.code]
        inside = [entry for entry in beside if (own := _class_of(use)) and _class_of(entry[1]) is own]
        likeliest = list(dict.fromkeys(inside[:1] + options + written))
        yield from next((some for some in (likeliest, found, beside) if 0 < len(some) <= _MOST_CHOICES), [])

    def _reads_of(self, name: str, function: syntax.Function | None, code: Code) -> int:
        is_local = function is not None and (
            name in calls.parameters_of(function) or any(syntax.assignments_in(function.body, name))
        )
        others = [one for one in self._codebase.cells if name in one.text] if code.cell else []
        trees = [function] if function and is_local else {one.tree for one in (code, *others)}
        names = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name))
        return sum(node.id == name and isinstance(node.ctx, ast.Load) for node in names)


def _scope_of(code: Code, node: ast.expr) -> ast.AST | None:
    return next((one for one in reversed(code.path_to(node)) if isinstance(one, syntax.DEFINITIONS)), None)


def _class_of(use: Use) -> ast.AST | None:
    return next((one for one in use.code.path_to(use.node) if isinstance(one, ast.ClassDef)), None)


def _down_to_a_certain(assignments: Iterator[Assignment]) -> Iterator[Assignment]:
    for assignment in assignments:
        yield assignment
        if assignment.is_certain:
            return


def _ends_in_a_certain(found: list[tuple[Code, Assignment]]) -> bool:
    return bool(found) and found[-1][1].is_certain
