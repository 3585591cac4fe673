"""Fixes that convert the checked values: where they are made, or where the failing line passes them on."""

from __future__ import annotations

import ast
import re

from ...report import Fix
from ..evidence import Evidence
from . import edits

_PART_OF_A_SPLIT = re.compile(r"train|val|test|(^|_)(tr|te|va)($|_)", re.I)


def made_at(evidence: Evidence) -> str:
    """Words for where the values should be converted."""
    maker = evidence.maker
    return f"after {maker.mention()}" if maker else "where they are made"


def converted(evidence: Evidence, template: str) -> Fix | None:
    """Changes all of the values as they are made. `{0}` in the template is their variable.

    Running that cell again makes them afresh, so it cannot convert them twice. It is not offered where another
    part of the data would be left as it is.
    """
    maker, name = evidence.maker, evidence.variable
    if not (maker and name and evidence.is_whole) or evidence.passed or _PART_OF_A_SPLIT.search(name):
        return None
    statements = evidence.history.statements
    datasets = [one for one in statements if one.calls(r"\w*Dataset") and not one.is_definition]
    is_changed_later = any(
        name in one.changes for one in statements[maker.order + 1 :] if not isinstance(one.node, ast.Expr)
    )
    if is_changed_later or any(name not in one.names for one in datasets if one.order > maker.order):
        return None
    helper = statements[maker.order]
    if helper.is_definition and any(name not in ast.unparse(call) for call in helper.calls(r"\w*Dataset")):
        return None
    return edits.followed_by(maker, f"{name} = {template.format(name)}")


def wrapped(evidence: Evidence, template: str) -> Fix | None:
    """Changes only what the failing line passes on. `{0}` in the template is the variable that holds it."""
    holder = evidence.holder
    line = holder and holder.line and holder.line.text
    if not (holder and line):
        return None
    wanted = ast.unparse(ast.parse(holder.name))
    for statement in reversed(evidence.history.statements):
        uses = [
            part
            for part in statement.parts
            if isinstance(part, (ast.Name, ast.Attribute, ast.Subscript))
            and isinstance(part.ctx, ast.Load)
            and statement.lines[part.lineno - 1].strip() == line
            and ast.unparse(part) == wanted
        ]
        if uses:
            return edits.replaced(statement, uses[0], template) if len(uses) == 1 else None
    return None
