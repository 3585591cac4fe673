"""Pickles a notebook's variables, with bulk data by reference."""

from __future__ import annotations

import importlib
import io
import mmap
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from . import dataloaders, revive
from .blocks import Owner, address_of
from .graph import CONTAINERS, LARGE, holds_device_tensors
from .reach import globals_of
from .reducers import CannotCopy, Reducer, is_importable, reduce_instance, reducer_for
from .substitutes import Missing

_SIZED = CONTAINERS | {str, bytes}
_LONG_TEXT = 1 << 20
_FUNCTION_STATE = (
    "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__",
)  # fmt: skip


class OverLimit(BaseException):
    """Not an Exception, so that no reducer takes it for a fault of its object."""


class Sink(io.BytesIO):
    def __init__(self, deadline: float, most_bytes: float) -> None:
        super().__init__()
        self._deadline, self._most_bytes = deadline, most_bytes

    def write(self, data: Any) -> int:
        if time.monotonic() > self._deadline or self.tell() + memoryview(data).nbytes > self._most_bytes:
            raise OverLimit
        return super().write(data)


@dataclass
class Seen:
    """What pickling comes across, besides bytes."""

    span_of: Callable[[Owner, Tensor | None, str], int]
    defer: Callable[[Any, str], int] | None
    earlier: Callable[[Any], tuple[Any, ...] | None] | None
    """The reference to an object that an earlier pickle holds."""
    variable: str = ""
    names: set[str] = field(default_factory=set)
    """The globals of notebook functions."""
    modules: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    identities: dict[int, weakref.ref[Any]] = field(default_factory=dict)
    lost: dict[int, tuple[str, str]] = field(default_factory=dict)
    """By the object's id: its variable, and the reason."""


class Pickler(cloudpickle.Pickler):
    def __init__(self, sink: Sink, seen: Seen) -> None:
        super().__init__(sink, protocol=5)
        self.seen = seen
        self._namespace = sys.modules["__main__"].__dict__
        self._reducers: dict[type, Callable[[Pickler, Any], Any]] = {}

    def persistent_id(self, item: Any) -> Any:
        kind, seen = type(item), self.seen
        if item is self._namespace:
            return ("namespace",)
        if seen.earlier and (reference := seen.earlier(item)):
            return reference
        if kind in _SIZED and len(item) > LARGE and seen.defer:
            large = len(item) > _LONG_TEXT if kind in (str, bytes) else not holds_device_tensors(item)
            return ("bulk", seen.defer(item, seen.variable)) if large else None
        return None

    def reducer_override(self, item: Any) -> Any:
        kind, seen = type(item), self.seen
        reducer = self._reducers.get(kind) or self._reducers.setdefault(kind, self._choose(kind))
        if kind.__weakrefoffset__:
            seen.identities[id(item)] = weakref.ref(item)
        try:
            return reducer(self, item)
        except Exception as error:
            if isinstance(error, RecursionError):
                raise
            why = "" if str(error).startswith("cannot pickle") else f" ({str(error).partition(chr(10))[0]})"
            reason = f"`{seen.variable}` holds a `{kind.__name__}`, which cannot be copied{why}"
            seen.lost[id(item)] = seen.variable, reason
            return Missing, (reason,)

    def _choose(self, kind: type) -> Callable[[Pickler, Any], Any]:
        self.seen.modules.add(kind.__module__)
        if issubclass(kind, type):
            return Pickler._class
        if issubclass(kind, Tensor):
            return Pickler._tensor
        if issubclass(kind, ModuleType):
            return Pickler._module
        if kind in (np.ndarray, np.memmap):
            return Pickler._array
        if kind is FunctionType:
            return Pickler._function
        if issubclass(kind, DataLoader):
            return lambda _, loader: dataloaders.without_workers(loader, reduce_instance(loader))
        if issubclass(kind, (torch.UntypedStorage, torch.TypedStorage)):
            return Pickler._storage
        if self.seen.defer and kind.__module__ == "pyarrow.lib" and hasattr(kind, "nbytes"):
            return Pickler._arrow
        reducer: Reducer = reducer_for(kind) or self.dispatch_table.get(kind) or reduce_instance
        return lambda _, item: reducer(item)

    def _class(self, cls: type) -> Any:
        self.seen.modules.add(cls.__module__)
        return super().reducer_override(cls)

    def _module(self, module: ModuleType) -> Any:
        name = vars(module).get("__name__")
        if sys.modules.get(str(name)) is not module:
            raise CannotCopy("it was not imported by name")
        self.seen.modules.add(str(name))
        return importlib.import_module, (name,)

    def _function(self, function: Any) -> Any:
        if original := vars(function).get("_torchdynamo_orig_callable"):
            return revive.same, (original,)
        self.seen.modules.add(function.__module__)
        if is_importable(function):
            return NotImplemented
        module = function.__globals__.get("__name__")
        if getattr(sys.modules.get(module), "__dict__", None) is not function.__globals__:
            return super().reducer_override(function)
        if function.__globals__ is self._namespace:
            self.seen.names |= globals_of(function.__code__)
            self.seen.files.add(function.__code__.co_filename)
        state = {name: getattr(function, name) for name in _FUNCTION_STATE}
        state["__annotations__"] = _annotations(function)
        arguments = function.__code__, module, function.__closure__
        return revive.function, arguments, state, None, None, revive.set_function_state

    def _arrow(self, data: Any) -> Any:
        """Arrow data never changes, so it can wait until it is needed."""
        assert self.seen.defer
        return revive.bulk, (self.seen.defer(data, self.seen.variable),)

    def _storage(self, storage: Any) -> Any:
        if getattr(storage, "_untyped_storage", storage).is_cuda:
            raise CannotCopy("it is raw GPU memory")
        return storage.__reduce_ex__(5)

    def _tensor(self, tensor: Tensor) -> Any:
        kind = type(tensor)
        wrapper = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wrapper or tensor.is_meta or tensor.is_quantized or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
            return tensor.__reduce_ex__(5)
        if not (tensor.is_cpu or tensor.is_cuda):
            raise CannotCopy(f"it is on {tensor.device}")
        state = {
            "attributes": dict(vars(tensor)),
            "grad": tensor.grad if tensor.is_leaf else None,
            "hooks": list((tensor._backward_hooks or {}).values()),
            "graph": None if tensor.is_leaf else self.seen.variable,
        }
        if tensor.layout is torch.strided:
            span = self.seen.span_of(tensor.untyped_storage(), tensor, self.seen.variable)
            layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
            build: Any = revive.tensor
            arguments: Any = span, tensor.dtype, layout, (tensor.is_conj(), tensor.is_neg())
        else:
            coalesced = tensor.is_sparse and tensor.is_coalesced()
            build = revive.sparse_tensor
            arguments = str(tensor.layout).removeprefix("torch."), dense_parts(tensor), tensor.shape, coalesced
        arguments += kind, tensor.requires_grad
        if state["grad"] is None and not (state["attributes"] or state["hooks"] or state["graph"]):
            return build, arguments
        return build, arguments, state, None, None, revive.set_tensor_state

    def _array(self, array: np.ndarray) -> Any:
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        owner: Owner = root.base.untyped_storage() if isinstance(root.base, Tensor) else root
        scattered = owner is root and not (root.flags.c_contiguous or root.flags.f_contiguous)
        if array.dtype.hasobject or array.dtype.kind == "T" or scattered or not array.nbytes:
            return np.asarray(array).__reduce_ex__(4)
        layout = array.dtype, array.shape, array.strides, address_of(array)[0] - address_of(owner)[0]
        if isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename and root.mode != "c":
            return revive.mapped_array, (str(root.filename), root.mode, root.offset, root.nbytes, *layout)
        return revive.array, (self.seen.span_of(owner, None, self.seen.variable), *layout, array.flags.writeable)


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The strided tensors that hold this one's data."""
    if tensor.layout is torch.strided:
        return [tensor]
    tensor = tensor.detach()
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def _annotations(function: Any) -> dict[str, Any]:
    try:
        return function.__annotations__
    except NameError:  # from Python 3.14 they are evaluated on first use
        return {}
