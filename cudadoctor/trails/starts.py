"""Where a trail through source starts: at a tensor's size, at its contents, or at a dataset's `return`."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Sequence
from types import CodeType
from typing import Any

from ..program import is_users_code
from . import calls, syntax
from .codebase import Code, Codebase
from .following import Follower, Link, Use, Way, link_to, quoted
from .stacks import Span, Spot, Stack, first_outside_torch, is_torchs

_MOST_LINKS, _MOST_IN_PYTHON = 6, 3
_TAKE_A_SHAPE = re.compile(r"(new_)?(empty|zeros|ones|full)|randn?|\w*Tensor|view|reshape|expand")
_SIZES_OF_LAYERS = ("num_embeddings", "out_features", "out_channels")
_FILLINGS = ("value", "fill_value", "padding_value")
_MODULES_OWN = ("register_parameter", "__setattr__")


def size_trail(codebase: Codebase, stack: Stack, axis: int, rank: int, size: int, opening: str) -> list[Link]:
    """How one axis of a tensor got its size. `opening` is the first sentence, on the first line outside torch."""
    depth = _first_caller(stack)
    code = None if depth is None else codebase.at(stack[depth])
    use = None
    if code and depth is not None:
        use = _size_in(code, stack[depth].span, axis, rank, depth, is_layer=stack[0].code.co_name in _MODULES_OWN)
        use = use or _size_parameter(codebase, stack, depth)
    return _trail(codebase, stack, use, size, opening)


def constant_trail(codebase: Codebase, stack: Stack, value: float, opening: str) -> list[Link]:
    """What the code calls a number that it has filled in, and where that is set."""
    depth = _first_caller(stack)
    code = None if depth is None else codebase.at(stack[depth])
    node = _filling_in(code, stack[depth].span) if code and depth is not None else None
    is_named = node is not None and any(syntax.variables_in(node))
    use = Use(code, node, depth) if code and node and is_named else None
    return _trail(codebase, stack, use, value, opening)


def argument_trail(codebase: Codebase, stack: Stack, value: float) -> list[Link]:
    """The user's lines behind the list or the array that a tensor was made from, in their innermost call."""
    depth = next((at for at, spot in enumerate(stack) if spot.is_users), None)
    code = None if depth is None else codebase.at(stack[depth])
    call = code.call_at(stack[depth].span) if code and depth is not None else None
    if not (code and call and call.args):
        return []
    return _in_python(codebase, stack, Use(code, call.args[0], depth, Way.LEADS_TO_IT), value)


def returned_trail(codebase: Codebase, function: CodeType, keys: Sequence[Any], value: float) -> list[Link]:
    """The line at which a dataset's function returns a field, and the lines behind it."""
    code = codebase.of(function.co_filename) if is_users_code(function.co_filename) else None
    definitions = (one for one in ast.walk(code.tree) if isinstance(one, syntax.Function)) if code else ()
    own = (one for one in definitions if syntax.first_line_of(one) == function.co_firstlineno)
    returns = [node.value for one in own for node in ast.walk(one) if isinstance(node, ast.Return) and node.value]
    if not code or len(returns) != 1:
        return []
    node = returns[0]
    for key in keys:
        node = _item_of(node, key) or node
    link = link_to(code, f"Your dataset returns it here, as a part of {quoted(node)}.", node)
    return [link, *_in_python(codebase, (), Use(code, node, None, Way.LEADS_TO_IT), value)]


def _item_of(node: ast.expr, key: Any) -> ast.expr | None:
    if isinstance(node, ast.Dict):
        return next((item for own, item in zip(node.keys, node.values) if getattr(own, "value", None) == key), None)
    is_listed = isinstance(node, (ast.Tuple, ast.List)) and type(key) is int and key < len(node.elts)
    return node.elts[key] if is_listed else None  # type: ignore[attr-defined]


def _in_python(codebase: Codebase, stack: Stack, use: Use, value: float) -> list[Link]:
    found = ((text, one) for text, one in Follower(codebase, stack, value).behind(use) if one.code.is_users)
    return [
        link_to(one.code, text, one.node, Way.LEADS_TO_IT) for text, one in itertools.islice(found, _MOST_IN_PYTHON)
    ]


def _trail(codebase: Codebase, stack: Stack, use: Use | None, number: float, opening: str) -> list[Link]:
    """The first line outside torch, and then the user's lines."""
    found = [("", use), *Follower(codebase, stack, number).behind(use)] if use else []
    found = [(text, one) for text, one in found if not is_torchs(one.code.file or "")]
    if found and found[0][1].is_the_number and found[0][1].depth is not None:
        first = found.pop(0)[1]
        is_written_out = syntax.literal_number(first.node) is not None
        text = opening if is_written_out else f"{opening} That number is {quoted(first.node)}."
        links = [link_to(first.code, text, first.node, first.way)]
    else:
        outside = first_outside_torch(stack)
        links = line_at(codebase, outside, opening) if outside else []
    # Of a library's further lines, only one that reads a config's field tells the user anything.
    fields = [one for _, one in found if not one.code.is_users and one.is_the_number and _is_of_a_config(one.node)]
    found = [(text, one) for text, one in found if text and (one.code.is_users or one in fields[:1])]
    if len(found) >= _MOST_LINKS - 1:
        found = [(text, one) for text, one in found if not one.only_passes]
    links += [link_to(one.code, text, one.node, one.way) for text, one in found]
    users = next((spot for spot in stack if spot.is_users), None)
    if users and links and not _is_quoted(users, links, codebase):
        in_libraries = sum(link.file is None and link.cell is None for link in links) or 1
        links[in_libraries:in_libraries] = line_at(codebase, users, "Your code led to that in this call.")
    return links[:_MOST_LINKS]


def _is_of_a_config(node: ast.expr) -> bool:
    return syntax.field_of(node) is not None and "config" in ast.unparse(node)


def _is_quoted(spot: Spot, links: list[Link], codebase: Codebase) -> bool:
    """Whether some link quotes a line of this call."""
    span, code = spot.span, codebase.at(spot)
    lines = range(span.line, (span.last_line or span.line) + 1)
    beside = (link for link in links if code and (link.file, link.cell) == (code.file, code.number))
    return any(link.span and link.span[0] in lines for link in beside)


def line_at(codebase: Codebase, spot: Spot, text: str) -> list[Link]:
    """The link to the line that a frame was running, if its source is known."""
    span, code = spot.span, codebase.at(spot)
    if not code:
        return []
    place = span.line, span.column or 0, span.last_line or span.line, span.last_column or 0
    return [Link(code.step(text, span.line), Way.LEADS_TO_IT, code.file if code.is_users else None, code.number, place)]


def _first_caller(stack: Stack) -> int | None:
    """The depth of the frame that asked for the tensor, past our own and those that only hand a call on."""
    for depth, spot in enumerate(stack):
        is_passing = spot.code.co_name in (*_MODULES_OWN, "__torch_function__", "handle_torch_function")
        if not (is_passing or spot.is_plumbing):
            return depth
    return None


def _size_in(code: Code, span: Span, axis: int, rank: int, depth: int, is_layer: bool) -> Use | None:
    if is_layer:  # the instruction stores the weight, so the call is somewhere in its statement
        statement = code.statement_at(span)
        made = [node for node in ast.walk(statement) if isinstance(node, ast.Call)] if statement else []
    else:
        made = list(filter(None, [code.call_at(span, "one_hot", "zeros", "new_zeros", "empty", "ones", "full")]))
    for call in made:
        name = syntax.called_name(call)
        if name == "one_hot" and (node := syntax.keyword_of(call, "num_classes") or next(iter(call.args[1:]), None)):
            return Use(code, node, depth)
        if name == "linspace" and (node := syntax.keyword_of(call, "steps") or next(iter(call.args[2:]), None)):
            return Use(code, node, depth)
        if name in ("arange", "eye") and len(call.args) == 1:
            return Use(code, call.args[0], depth)
        if _TAKE_A_SHAPE.fullmatch(name) and (given := syntax.keyword_of(call, "size") or next(iter(call.args), None)):
            sizes = given.elts if isinstance(given, (ast.Tuple, ast.List)) else call.args
            is_spelled_out = len(sizes) == rank or any(isinstance(one, ast.Starred) for one in sizes)
            plain = next((at for at, one in enumerate(sizes) if isinstance(one, ast.Starred)), len(sizes))
            if is_spelled_out and axis < plain and syntax.literal_number(sizes[axis]) != -1:
                return Use(code, sizes[axis], depth)
            return Use(code, given, depth).as_a_part() if code.is_users else None
    return None


def _size_parameter(codebase: Codebase, stack: Stack, depth: int) -> Use | None:
    """The argument that sizes a layer whose weight is given to it, or is made later."""
    function = calls.function_at(codebase, stack, depth)
    names = [name for name in calls.parameters_of(function) if name in _SIZES_OF_LAYERS] if function else []
    given = calls.given_for(names[0], codebase, stack, depth) if names else None
    return Use(given.code, given.node, given.depth) if given and not given.is_unpacked else None


def _filling_in(code: Code, span: Span) -> ast.expr | None:
    if not (call := code.call_at(span, "full", "masked_fill", "masked_fill_", "pad", "pad_sequence")):
        statement = code.statement_at(span)
        is_a_store = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Subscript)
        return statement.value if isinstance(statement, ast.Assign) and is_a_store else None
    name = syntax.called_name(call)
    place = 2 if name == "pad_sequence" else 1 if re.fullmatch(r"(new_)?full(_like)?", name) else None
    by_place = call.args[-1:] if "fill" in name else call.args[place:][:1] if place else []
    return syntax.keyword_of(call, *_FILLINGS) or next(iter(by_place), None)
