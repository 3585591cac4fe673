"""How to pickle what pickle cannot, or would get wrong. These run only when a state is written."""

from __future__ import annotations

import io
import marshal
import os
import sqlite3
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from ..libraries import OPTIMIZER, belongs_to, module_of
from . import pure, revive
from .kinds import CONNECTIONS, FRONT_END, TRACKERS, Kind, SlotState
from .substitutes import CannotCopy, Inert, Sealed, Unavailable, Verbatim

Reducer = Callable[[Any], Any]
_LARGEST_DUMP = 16 << 20


def reducer_for(kind: Kind) -> Reducer | None:
    cls = kind.cls
    if exact := _EXACT.get(cls):
        return exact
    if issubclass(cls, io.IOBase) and not issubclass(cls, (io.BytesIO, io.StringIO)):
        return _other_file
    if belongs_to(cls, *FRONT_END):
        return _page_object
    if belongs_to(cls, *TRACKERS):
        return lambda _: (Inert, ())
    if issubclass(cls, threading.Thread):
        return lambda _: (Inert, ("A thread cannot be copied, so calls to it did nothing.",))
    if belongs_to(cls, *CONNECTIONS):
        return _refuse
    if module_of(cls) == "accelerate.state" and hasattr(cls, "_shared_state"):
        # All of a class's instances share one dict, which pickle would split up.
        return lambda state: (revive.shared_state, (cls,), dict(vars(state)), None, None, revive.set_attributes)
    if OPTIMIZER in kind.lineage and kind.methods["__getstate__"].__module__ == "torch.optim.optimizer":
        return lambda optimizer: (revive.blank, (cls,), dict(vars(optimizer)))  # its own way drops hooks
    return None


def has_own_way(kind: Kind) -> bool:
    """Whether pickling it would run Python code, which may have any effect."""
    methods = (kind.methods.get(name) for name in ("__getstate__", "__reduce__", "__reduce_ex__"))
    return any(type(one) is types.FunctionType and one.__module__ != "torch.nn.modules.module" for one in methods)


def reduce_twin(twin: Any, kind: Kind) -> Any:
    """The object's own way. If that fails, or needs something that is sealed, its attributes as they are."""
    attributes = kind.attributes.__get__(twin) if kind.attributes else {}
    before = dict.copy(attributes)
    try:
        reduced = twin.__reduce_ex__(5)
    except Exception as error:
        is_refusal = type(kind.methods.get("__getstate__")) is not types.FunctionType
        if is_refusal and not isinstance(error, Unavailable):
            raise
        return _as_it_is(twin, kind, before)
    if "torch.utils.data.dataloader.DataLoader" in kind.lineage and before.get("_iterator") is not None:
        # Persistent workers cannot be copied, so the copy starts its own when it is first iterated.
        return (*reduced[:2], {**reduced[2], "_iterator": Sealed().seal((revive.RestartedWorkers, ()))}, *reduced[3:])
    is_default = not (has_own_way(kind) or "__setstate__" in kind.methods or kind.slots)
    if is_default and before and kind.base is not types.SimpleNamespace:
        return (*reduced[:2], attributes, *(*reduced[3:], None, None)[:2], revive.set_dict)
    return reduced


def _as_it_is(twin: Any, kind: Kind, attributes: dict[str, Any]) -> Any:
    setting, *values = kind.fields_of(twin)
    if kind.base is tuple or setting is not None:
        raise CannotCopy("its own way of being copied failed")
    slots = {slot.__name__: value for slot, value in zip(kind.slots, values) if value is not SlotState.EMPTY}
    state = attributes, slots, kind.base, kind.items_of(twin) if kind.is_container else []
    return revive.blank, (kind.cls, kind.base), state, None, None, revive.set_everything


def has_running_thread(attributes: dict[str, Any]) -> bool:
    inner = (one.sealed_recipe[1][:1] if type(one) is Sealed else [one] for one in attributes.values())
    return any(issubclass(type(one), threading.Thread) and one.is_alive() for some in inner for one in some)


def _refuse(item: Any) -> Any:
    raise CannotCopy("it works only in this kernel")


def _page_object(item: Any) -> Any:
    value = getattr(item, "_trait_values", {}).get("value")  # a slider's value may steer the cell
    return Inert, (None, {"value": value} if isinstance(value, (int, float, str, tuple)) else None)


def _other_file(file: Any) -> Any:
    return (revive.closed_file, ()) if file.closed and file not in (sys.stdout, sys.stderr) else pure.file(file)


def _database(connection: sqlite3.Connection) -> Any:
    cursor = sqlite3.Cursor(connection)  # one without the user's row factory
    path = cursor.execute("PRAGMA database_list").fetchall()[0][2]
    if path and not connection.in_transaction:
        return revive.database, (path, None, connection.row_factory)
    if path and os.path.getsize(path) > _LARGEST_DUMP:
        raise CannotCopy("it is in the middle of a transaction")
    return revive.database, (path, "\n".join(connection.iterdump()), connection.row_factory)


_EXACT: dict[Any, Reducer] = {
    types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),  # cloudpickle drops the file's name
    Verbatim: lambda verbatim: (revive.same, (verbatim.value,)),
    sqlite3.Connection: _database,
}
