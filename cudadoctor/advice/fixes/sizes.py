"""Fixes that give a layer another size, on the line where its trail says that the size is written."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...report import Fix
from ...trails import Way
from ..evidence import Evidence
from ..history import Statement
from ..limits import TABLES, heads_in, rows_of
from . import edits


class Size(NamedTuple):
    """An expression of the user's that gave a layer its size, and nothing else."""

    statement: Statement
    node: ast.expr


def with_size(evidence: Evidence, size: int) -> Fix | None:
    """The fix that writes another number, if the size is written as one."""
    written = next((one for one in _sizes(evidence) if isinstance(one.node, ast.Constant)), None)
    return edits.replaced(written.statement, written.node, str(size)) if written else None


def with_room_for_the_largest(evidence: Evidence) -> Fix | None:
    """The fix that adds 1, if the size is the largest id."""
    sizes = (one for one in _sizes(evidence) if re.fullmatch(r"(int\()?[^+]*\bmax\([^+]*", ast.unparse(one.node)))
    largest = next(sizes, None)
    return edits.replaced(largest.statement, largest.node, "{0} + 1") if largest else None


def _sizes(evidence: Evidence) -> Iterator[Size]:
    for link in evidence.limit.links if _can_grow_alone(evidence) else ():
        statement = evidence.statement_at(link) if link.way is Way.IS_THE_NUMBER else None
        for node in statement.parts if statement else ():
            if statement and isinstance(node, ast.expr) and edits.span_of(node) == link.span:
                yield Size(statement, node)


def _can_grow_alone(evidence: Evidence) -> bool:
    """Whether the program would still run with only this layer's size changed."""
    weight = evidence.limit.weight
    if not weight or evidence.mentions(r"\b(load_state_dict|load_from_checkpoint)\("):
        return False
    if isinstance(weight.layer, TABLES):
        tables = (one for one in weight.model.modules() if isinstance(one, TABLES))
        return sum(rows_of(one) == evidence.size for one in tables) == 1
    last = [one for one in weight.model.modules() if one._parameters][-1]
    is_written_again = evidence.mentions(rf"(view|reshape|one_hot)\([^\n]*?\b{evidence.size}\)")
    return weight.layer is last and len(heads_in(evidence)) == 1 and not is_written_again
