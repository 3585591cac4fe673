"""The few types whose state is read before a cell, although that takes some code: docs/saved-state.md lists them.

A recipe is what pickle calls a reduced value. Making one changes nothing, and runs nothing that a user has written.
"""

from __future__ import annotations

import copyreg
import functools
import io
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from ..libraries import belongs_to, class_field, module_of
from ..program import MAIN, Program, globals_of_module
from . import arrays, revive
from .kinds import Kind
from .substitutes import CannotCopy, TooLarge

if TYPE_CHECKING:
    from .buffers import Buffer

_FUNCTION_STATE = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
_ITERATORS: Any = (
    iter([]),
    iter(()),
    iter(""),
    iter("é"),
    iter(b""),
    iter(range(0)),
    reversed([0]),
    enumerate(""),
    zip(),
)
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)


class Reader(Protocol):
    """What a recipe needs from the walk or the pickler that asks for it."""

    program: Program
    variable: str

    @property
    def most_items(self) -> float: ...
    def span_of(self, owner: Buffer, device: str = "cpu") -> int: ...
    def meet_code(self, code: types.CodeType) -> None: ...
    def meet_module(self, name: str) -> None: ...


Recipe = Callable[[Any, Reader], Any]
"""It returns NotImplemented or a name for an object that can be imported."""


def recipe_for(kind: Kind) -> Recipe | None:
    name = f"{module_of(kind.cls)}.{class_field(kind.cls, '__name__')}"
    if exact := _EXACT.get(kind.cls) or _BY_NAME.get(name):
        return exact
    if "tqdm.std.tqdm" in kind.lineage:
        return lambda bar, _: (revive.progress_bar, (vars(bar).get("iterable"), vars(bar).get("total")))
    if belongs_to(kind.cls, "numpy.random", "torch.return_types") or _is_pandas(kind):
        return _own
    if any(parent.startswith("torch.") for parent in kind.lineage):
        from . import tensors

        return tensors.recipe_for(kind)
    return None


def _is_pandas(kind: Kind) -> bool:
    """Whether this is a pandas class, but not an Arrow column: those would copy themselves, and are plain anyway."""
    return belongs_to(kind.cls, "pandas") and not any(".arrow." in name for name in kind.lineage)


def _own(item: Any, _: Reader | None = None) -> Any:
    parts = item.__reduce_ex__(4)
    # pickle takes `__newobj__` only from an instance of that very class, which a twin of this will not be.
    return (revive.new, *parts[1:]) if parts[0] is vars(copyreg)["__newobj__"] else parts


def _buffer(item: Any, reader: Reader) -> Any:
    if item.__sizeof__() > 8 * reader.most_items:
        raise TooLarge
    return _own(item)


def _frozenset(items: frozenset[Any], reader: Reader) -> Any:
    if len(items) > reader.most_items:
        raise TooLarge
    return frozenset, (list(items),)


def is_importable(item: Any, module: Any, name: Any) -> bool:
    found: Any = None if module == MAIN or type(module) is not str else sys.modules.get(module)
    for part in str(name).split("."):
        members = class_field(found, "__dict__") if issubclass(type(found), type) else globals_of_module(found)
        found = members.get(part)
        found = found.__func__ if type(found) is staticmethod else found
    return found is item


def _function(function: Any, reader: Reader) -> Any:
    if original := vars(function).get("_torchdynamo_orig_callable"):
        return revive.same, (original,)
    is_programs = function.__globals__ is reader.program.namespace
    module = MAIN if is_programs else function.__globals__.get("__name__")
    if is_programs:
        reader.meet_code(function.__code__)
    else:
        reader.meet_module(function.__module__)
        has_module = globals_of_module(sys.modules.get(module)) is function.__globals__
        if is_importable(function, function.__module__, function.__qualname__) or not has_module:
            return NotImplemented
    state = {name: getattr(function, name) for name in _FUNCTION_STATE}
    if sys.version_info < (3, 14) or function.__annotate__ is None:  # or else reading them would evaluate them
        state["__annotations__"] = function.__annotations__
    return revive.function, (function.__code__, module, function.__closure__), state, None, None, revive.set_function


def _cell(cell: types.CellType, _: Reader) -> Any:
    try:
        contents = (cell.cell_contents,)
    except ValueError:
        return revive.cell, ()
    return revive.cell, (), contents, None, None, revive.set_cell


def _cached(wrapper: Any, _: Reader) -> Any:
    name = vars(wrapper).get("__qualname__")
    if is_importable(wrapper, vars(wrapper).get("__module__"), name):
        return name
    return revive.cached, (wrapper.__wrapped__, wrapper.cache_parameters())


def _reference(reference: Any, _: Reader) -> Any:
    target = reference()
    return (revive.dead_reference, ()) if target is None else (type(reference), (target,))


def _proxy(proxy: Any, _: Reader) -> Any:
    return weakref.proxy, (proxy.__repr__.__self__,)


def _weak_container(container: Any, reader: Reader) -> Any:
    if len(container) > reader.most_items:
        raise TooLarge
    items = list(container if type(container) is weakref.WeakSet else container.items())
    return type(container), (), items, None, None, revive.set_items


def file(opened: Any, _: Reader | None = None) -> Any:
    for name in ("stdout", "stderr"):
        if opened is getattr(sys, name) or opened is getattr(sys, f"__{name}__"):
            return revive.stream, (name,)
    raw = opened
    while type(raw) in _FILES[1:]:
        raw = raw.buffer if type(raw) is io.TextIOWrapper else raw.raw
    if type(raw) is io.FileIO and raw.closed:
        return revive.closed_file, ()
    if type(raw) is not io.FileIO or not isinstance(raw.name, (str, os.PathLike)) or not raw.seekable():
        raise CannotCopy("it is not a plain file")
    binary = "" if type(opened) is io.TextIOWrapper else "b"
    path, encoding = os.path.abspath(raw.name), getattr(opened, "encoding", None)
    if raw.writable():
        return revive.file, (path, "a" + binary + "+" * raw.readable(), encoding, None)
    return revive.file, (path, "r" + binary, encoding, opened.tell())


_EXACT: dict[Any, Recipe] = {
    types.FunctionType: _function,
    types.CellType: _cell,
    types.MethodType: lambda method, _: (revive.method, (method.__func__, method.__self__)),
    types.BuiltinFunctionType: _own,
    functools.partial: _own,
    type(functools.cache(len)): _cached,
    property: lambda one, _: (property, (one.fget, one.fset, one.fdel, one.__doc__)),
    **dict.fromkeys((classmethod, staticmethod), lambda one, _: (type(one), (one.__func__,))),
    frozenset: _frozenset,
    **dict.fromkeys((bytearray, io.BytesIO, io.StringIO), _buffer),
    **dict.fromkeys(map(type, _ITERATORS), _own),
    **dict.fromkeys(_FILES, file),
    type(threading.Lock()): lambda *_: (revive.lock, ("Lock",)),
    type(threading.RLock()): lambda *_: (revive.lock, ("RLock",)),
    threading.Condition: lambda *_: (revive.lock, ("Condition",)),
    threading.local: lambda local, _: (threading.local, (), dict(vars(local))),
    **dict.fromkeys((weakref.ref, weakref.WeakMethod), _reference),
    **dict.fromkeys((weakref.ProxyType, weakref.CallableProxyType), _proxy),
    **dict.fromkeys((weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet), _weak_container),
}
_BY_NAME: dict[str, Recipe] = {
    "numpy.ndarray": arrays.array,
    "numpy.memmap": arrays.array,
    "array.array": _buffer,
    "random.Random": _own,
}
