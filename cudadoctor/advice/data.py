"""What the notebook's own data says about the checked values, and how to convert them where they are made."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from ..libraries import is_instance
from ..report import Fix
from . import edits
from .evidence import Evidence
from .names import instances

_PART_OF_A_SPLIT = re.compile(r"train|val|test|(^|_)(tr|te|va)($|_)", re.I)


class Classes(NamedTuple):
    """A list of class names, and the expression that gives it."""

    expression: str
    names: list[str]


def classes_of_dataset(evidence: Evidence) -> Classes | None:
    """The class names that the one dataset behind the failing line has, if the bad labels are among them."""
    used = {
        name: value for name, value in evidence.namespace.items() if any(name in one.binds for one in evidence.upstream)
    }
    found: dict[tuple[str, ...], Classes] = {}
    for name, value in instances(used, object, depth=3):
        if name.endswith(".classes") and type(value) is list and all(type(one) is str for one in value):
            found.setdefault(tuple(value), Classes(name, value))
        elif is_instance(value, "datasets.Dataset"):
            for column, feature in vars(value)["_info"].features.items():
                if is_instance(feature, "datasets.ClassLabel"):
                    found.setdefault(tuple(feature.names), Classes(f'{name}.features["{column}"].names', feature.names))
    classes = found.popitem()[1] if len(found) == 1 else None
    return classes if classes and evidence.bad[0] >= 0 and evidence.bad[-1] < len(classes.names) else None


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
    if not (maker and name and evidence.is_whole) or _PART_OF_A_SPLIT.search(name):
        return None
    statements = evidence.history.statements
    datasets = [one for one in statements if one.calls(r"\w*Dataset") and not one.is_definition]
    is_changed_later = any(
        name in one.changes for one in statements[maker.order + 1 :] if not isinstance(one.node, ast.Expr)
    )
    if is_changed_later or any(name not in one.names for one in datasets if one.order > maker.order):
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
