"""Finds the code that gave a layer its size."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ..report import Fix
from . import edits
from .evidence import Evidence
from .history import Statement
from .names import instances

# For each kind of layer, the place and the name of the argument that the op's range comes from.
_SIZES: dict[type[nn.Module], tuple[int, str]] = {
    nn.Linear: (1, "out_features"),
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d), (1, "out_channels")),
    **dict.fromkeys((nn.Embedding, nn.EmbeddingBag), (0, "num_embeddings")),
}
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_COUNTS_THINGS = re.compile(r"class|label|categor|vocab|token|user|item|output", re.I)


class Size(NamedTuple):
    """An expression in the notebook."""

    statement: Statement
    node: ast.expr
    is_only_for_this: bool = True

    @property
    def mention(self) -> str:
        return self.statement.mention(re.escape(self.statement.lines[self.node.lineno - 1].strip()))

    @property
    def origin(self) -> str:
        """A sentence, for advice that has no fix."""
        return f" Its size comes from {self.mention}."

    def set_to(self, size: int) -> Fix | None:
        is_literal = isinstance(self.node, ast.Constant)
        return edits.replaced(self.statement, self.node, str(size)) if is_literal and self.is_only_for_this else None


def size_of_head(evidence: Evidence) -> Size | None:
    """The size of the one layer behind the failing line that has as many outputs as the op has classes."""
    used = {name for one in evidence.upstream for name in one.binds}
    models = [(name, model) for name, model in instances(evidence.namespace, nn.Module, depth=0) if name in used]
    heads = {
        id(layer): (name, layer, model)
        for name, model in models
        for layer in model.modules()
        if type(layer) in _SIZES and not isinstance(layer, _TABLES) and _size(layer) == evidence.size
    }
    if len(heads) != 1:
        return None
    name, head, model = heads.popitem()[1]
    size, last = _size_in_code(evidence, name, head), [one for one in model.modules() if one._parameters][-1]
    is_repeated = evidence.mentions(rf"(view|reshape|one_hot)\([^()]*\b{evidence.size}\b|classes={evidence.size}\b")
    is_written_once = not is_repeated or (
        size is not None and is_repeated is size.statement and not is_repeated.is_definition
    )
    return size if size is None or (head is last and is_written_once) else size._replace(is_only_for_this=False)


def size_of_table(evidence: Evidence) -> Size | None:
    """The size of the embedding that is running."""
    placement, table = evidence.placement, evidence.module
    if not (placement and placement.root_name and table is not None and type(table) in _TABLES):
        return None
    alike = [one for one in placement.root.modules() if type(one) is type(table) and _size(one) == evidence.size]
    return _size_in_code(evidence, re.split(r"\W", placement.root_name)[0], table) if len(alike) == 1 else None


def _size(layer: nn.Module) -> int:
    return getattr(layer, _SIZES[type(layer)][1])


def _size_in_code(evidence: Evidence, model: str, layer: nn.Module) -> Size | None:
    statements = evidence.history.behind([model])
    found = [
        size
        for one in statements
        for call in one.calls(f"(Lazy)?{type(layer).__name__}")
        if (node := _argument(call, *_SIZES[type(layer)])) and (size := _origin(Size(one, node), statements))
    ]
    exact = [size for size in found if isinstance(size.node, ast.Constant) and size.node.value == _size(layer)]
    candidates = exact or [size for size in found if not isinstance(size.node, ast.Constant)]
    if len(candidates) != 1:
        return None
    # Saved weights would no longer fit.
    is_loaded = any(
        one.calls("load_state_dict|load|load_from_checkpoint") and model in one.changes | one.binds
        for one in statements
    )
    return candidates[0]._replace(is_only_for_this=False) if is_loaded else candidates[0]


def _argument(call: ast.Call, place: int, name: str) -> ast.expr | None:
    keyword = next((word.value for word in call.keywords if word.arg == name), None)
    return keyword or (call.args[place] if place < len(call.args) else None)


def _origin(size: Size, statements: list[Statement], depth: int = 4) -> Size:
    """Follows a name back through parameters and constants."""
    if not isinstance(size.node, ast.Name) or not depth:
        return size
    name = size.node.id
    uses = sum(
        isinstance(part, ast.Name) and part.id == name and isinstance(part.ctx, ast.Load)
        for one in statements
        for part in one.parts
    )
    is_only_for_this = size.is_only_for_this and (uses == 1 or bool(_COUNTS_THINGS.search(name)))
    values = list(_passed_as(name, size.statement, statements)) or [
        (one, one.node.value)
        for one in statements
        if isinstance(one.node, ast.Assign) and [ast.unparse(target) for target in one.node.targets] == [name]
    ]
    return _origin(Size(*values[0], is_only_for_this), statements, depth - 1) if len(values) == 1 else size


def _passed_as(name: str, definition: Statement, statements: list[Statement]) -> Iterator[tuple[Statement, ast.expr]]:
    """What each call of a function or class gives for this parameter."""
    node, skipped = definition.node, 0
    title = getattr(node, "name", "")
    if isinstance(node, ast.ClassDef):
        node, skipped = next((one for one in node.body if getattr(one, "name", "") == "__init__"), node), 1
    parameters = [one.arg for one in node.args.args] if isinstance(node, ast.FunctionDef) else []
    if isinstance(node, ast.FunctionDef) and name in parameters:
        default = dict(zip(reversed(parameters), reversed(node.args.defaults))).get(name)
        for caller in statements:
            for call in caller.calls(re.escape(title)):
                if given := _argument(call, parameters.index(name) - skipped, name):
                    yield caller, given
                elif default:
                    yield definition, default
