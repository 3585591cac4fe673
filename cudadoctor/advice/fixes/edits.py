"""Fixes, as changes to one line of a statement of the user's. Each gives None where one line cannot do it."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

from ...masking import looks_secret
from ...report import Fix
from ..history import Statement


class _Change(NamedTuple):
    line: int
    start: int
    end: int
    """In bytes, as `ast` counts."""
    text: str


def span_of(node: ast.expr) -> tuple[int, int, int | None, int | None]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def replaced(statement: Statement, node: Any, template: str) -> Fix | None:
    """The fix that puts the template in the place of this node.

    `{0}` in the template is the node's present text, in brackets if it needs them.
    """
    if node.lineno != node.end_lineno:
        return None
    text = statement.lines[node.lineno - 1].encode()[node.col_offset : node.end_col_offset].decode()
    is_closed = isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call))
    new = template.replace("{0}", text if is_closed else f"({text})")
    return _fix(statement, [_Change(node.lineno, node.col_offset, node.end_col_offset, new)])


def with_keywords(statement: Statement, call: ast.Call, **values: Any) -> Fix | None:
    given: dict[Any, Any] = {word.arg: word.value for word in call.keywords}
    if None in given:
        return None  # `**options` may have them
    changes = [
        _Change(
            old.lineno, old.col_offset, old.end_col_offset if old.lineno == old.end_lineno else -1, repr(values[name])
        )
        for name, old in given.items()
        if name in values
    ]
    if new := ", ".join(f"{name}={value!r}" for name, value in values.items() if name not in given):
        arguments: list[Any] = [*call.args, *call.keywords]
        if any(isinstance(one, ast.GeneratorExp) for one in arguments):
            return None
        if last := max(arguments, key=lambda one: (one.end_lineno, one.end_col_offset), default=None):
            changes.append(_Change(last.end_lineno, last.end_col_offset, last.end_col_offset, f", {new}"))
        elif call.end_lineno and call.end_col_offset:
            changes.append(_Change(call.end_lineno, call.end_col_offset - 1, call.end_col_offset - 1, new))
    return _fix(statement, changes)


def followed_by(statement: Statement, code: str) -> Fix | None:
    """The fix that adds code after the statement, if it would run exactly once there."""
    node: Any = statement.node
    if statement.is_nested or statement.is_definition:
        return None
    line = statement.lines[node.end_lineno - 1].encode()
    is_last = not line[node.end_col_offset :].strip().startswith(b";")
    at = len(line.rstrip()) if is_last else node.end_col_offset
    if line[:1].isspace():
        is_last, at = False, node.end_col_offset  # a second line would lose its indentation as it is pasted
    return _fix(statement, [_Change(node.end_lineno, at, at, f"\n{code}" if is_last else f"; {code}")])


def _fix(statement: Statement, changes: list[_Change]) -> Fix | None:
    if len({change.line for change in changes}) != 1 or any(change.end < 0 for change in changes):
        return None
    old = statement.lines[changes[0].line - 1]
    if looks_secret(old):  # it could not be shown as it must be pasted
        return None
    new = old.encode()
    for change in sorted(changes, reverse=True):
        new = new[: change.start] + change.text.encode() + new[change.end :]
    try:
        ast.parse(
            "\n".join([*statement.lines[: changes[0].line - 1], new.decode(), *statement.lines[changes[0].line :]])
        )
    except SyntaxError:
        return None
    where = statement.place_of(changes[0].line)
    return Fix(new.decode().strip(), old.strip(), replaces=True, where=where, file=statement.source.file)
