"""How to pickle what pickle cannot, or would get wrong. Nothing here changes or consumes its object."""

from __future__ import annotations

import functools
import io
import marshal
import os
import sqlite3
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import accelerate, dataloaders, revive
from .graph import CONNECTIONS, FRONT_END, TRACKERS, belongs_to
from .substitutes import Inert

Reducer = Callable[[Any], Any]
_LARGEST_SCRIPT = 256 << 20


class CannotCopy(Exception):
    pass


def reducer_for(kind: type) -> Reducer | None:
    if exact := _EXACT.get(kind):
        return exact
    if issubclass(kind, io.IOBase) and not issubclass(kind, (io.BytesIO, io.StringIO)):
        return _file
    if belongs_to(kind, {"tqdm"}) and hasattr(kind, "set_postfix"):
        return lambda bar: (revive.progress_bar, (bar.iterable, bar.total))
    if belongs_to(kind, FRONT_END):
        return _page_object
    if belongs_to(kind, TRACKERS):
        return lambda _: (Inert, ())
    if belongs_to(kind, CONNECTIONS) or issubclass(kind, threading.Thread):
        return _refuse
    if issubclass(kind, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        return _script
    return dataloaders.reducer_for(kind) or accelerate.reducer_for(kind)


def reduce_instance(item: Any) -> Any:
    """The object's own way, but undoing what a careless `__getstate__` does, and surviving one that raises."""
    kind = type(item)
    if not kind.__dictoffset__:
        return item.__reduce_ex__(5)
    attributes = object.__getattribute__(item, "__dict__")
    getstate = getattr(kind, "__getstate__", None)
    if getstate is torch.nn.Module.__getstate__:
        return item.__reduce_ex__(5)
    if any(issubclass(type(value), threading.Thread) for value in attributes.values()):
        return Inert, (f"A `{kind.__name__}` has a thread of its own, so calls to it did nothing.",)
    before = dict(attributes)
    if getstate is torch.optim.Optimizer.__getstate__:  # which drops hooks and the scheduler's wrapper
        return revive.blank, (kind,), before
    try:
        reduced = item.__reduce_ex__(5)
    except Exception:
        if not isinstance(getstate, types.FunctionType) or _has_native_state(kind):
            raise
        reduced = revive.blank, (kind,), before, None, None, revive.set_attributes
    if attributes.keys() != before.keys() or any(attributes[key] is not before[key] for key in before):
        reduced = tuple(dict(part) if part is attributes else part for part in reduced)
        attributes.clear()
        attributes.update(before)
    return reduced


def _has_native_state(kind: type) -> bool:
    return kind.__new__ is not object.__new__ or any(vars(base).get("__slots__") for base in kind.__mro__)


def _refuse(item: Any) -> Any:
    raise CannotCopy("it belongs to this process")


def _page_object(item: Any) -> Any:
    value = getattr(item, "_trait_values", {}).get("value")  # a slider's value may steer the cell
    return Inert, (None, {"value": value} if isinstance(value, (int, float, str, tuple)) else None)


def _file(file: Any) -> Any:
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return revive.stream, (name,)
    if file.closed:
        return revive.closed_file, ()
    if type(file).__module__ != "_io" or not isinstance(file.name, str) or not hasattr(file, "mode"):
        raise CannotCopy("it is not a plain file")
    binary = "" if isinstance(file, io.TextIOBase) else "b"
    path, encoding = os.path.abspath(file.name), getattr(file, "encoding", None)
    if file.writable():
        return revive.file, (path, "a" + binary + "+" * file.readable(), encoding, None)
    return revive.file, (path, "r" + binary, encoding, file.tell())


def _database(connection: sqlite3.Connection) -> Any:
    cursor = sqlite3.Cursor(connection)  # one without the user's row factory
    path = cursor.execute("PRAGMA database_list").fetchall()[0][2]
    if path and not connection.in_transaction:
        return revive.database, (path, None, connection.row_factory)
    if path and os.path.getsize(path) > 16 << 20:
        raise CannotCopy("it is in the middle of a transaction")
    return revive.database, (path, "\n".join(connection.iterdump()), connection.row_factory)


_saved_scripts: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


def _script(script: Any) -> Any:
    """TorchScript's code is saved once, and its tensors travel like any others."""
    is_module = isinstance(script, torch.nn.Module)
    tensors = {**dict(script.named_parameters()), **dict(script.named_buffers())} if is_module else {}
    if script not in _saved_scripts:
        if sum(tensor.nbytes for tensor in tensors.values()) > _LARGEST_SCRIPT:
            raise CannotCopy("it is a large TorchScript module")
        _saved_scripts[script] = script.save_to_buffer()
    return revive.script, (_saved_scripts[script], tensors, is_module and script.training)


def _cell(cell: types.CellType) -> Any:
    try:
        contents = (cell.cell_contents,)
    except ValueError:
        return revive.cell, ()
    return revive.cell, (), contents, None, None, revive.set_cell


def _reference(reference: Any) -> Any:
    target = reference()
    return (revive.dead_reference, ()) if target is None else (type(reference), (target,))


def _generator(generator: torch.Generator) -> Any:
    state = generator.get_state().numpy().tobytes()
    return revive.generator, (str(generator.device), generator.initial_seed(), state)


def _cached(wrapper: Any) -> Any:
    if is_importable(wrapper):
        return wrapper.__qualname__
    return revive.cached, (wrapper.__wrapped__, wrapper.cache_parameters())


def is_importable(item: Any) -> bool:
    found: Any = None if item.__module__ == "__main__" else sys.modules.get(item.__module__)
    for part in item.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is item


_EXACT: dict[Any, Reducer] = {
    types.CellType: _cell,
    types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),  # cloudpickle drops the file's name
    type(functools.cache(len)): _cached,
    type(threading.Lock()): lambda _: (threading.Lock, ()),
    type(threading.RLock()): lambda _: (threading.RLock, ()),
    threading.Condition: lambda _: (threading.Condition, ()),
    threading.local: lambda local: (threading.local, (), dict(vars(local))),
    weakref.ref: _reference,
    weakref.WeakMethod: _reference,
    weakref.ProxyType: lambda proxy: (weakref.proxy, (proxy.__repr__.__self__,)),
    weakref.CallableProxyType: lambda proxy: (weakref.proxy, (proxy.__repr__.__self__,)),
    weakref.WeakKeyDictionary: lambda mapping: (type(mapping), (), None, None, iter(list(mapping.items()))),
    weakref.WeakValueDictionary: lambda mapping: (type(mapping), (), None, None, iter(list(mapping.items()))),
    sqlite3.Connection: _database,
    torch.Generator: _generator,
    torch.cuda.Stream: lambda _: (revive.cuda_handle, ("Stream", {})),
    torch.cuda.Event: lambda _: (revive.cuda_handle, ("Event", {"enable_timing": True})),
}
