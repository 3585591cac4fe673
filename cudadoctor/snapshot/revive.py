"""The functions that a snapshot's pickles call. Their names and arguments are part of the saved format."""

from __future__ import annotations

import contextvars
import functools
import importlib
import io
import sqlite3
import sys
import types
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .checksum import as_bytes
from .settings import state_tensor
from .substitutes import Missing


class Target(Protocol):
    """What differs between a replay and a restore."""

    replaying: bool

    def storage(self, span: int) -> torch.UntypedStorage: ...
    def bulk(self, number: int) -> Any: ...
    def note(self, text: str) -> None: ...
    def adopt(self, tensor: Tensor, like: Tensor) -> Tensor: ...


TARGET: contextvars.ContextVar[Target] = contextvars.ContextVar("target")


def same(value: Any) -> Any:
    return value


def bulk(number: int) -> Any:
    return TARGET.get().bulk(number)


def tensor(
    span: int, dtype: torch.dtype, layout: tuple[Any, ...], bits: tuple[bool, bool], cls: type, needs_grad: bool
) -> Tensor:
    storage = TARGET.get().storage(span)
    data = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
    data = data.conj() if bits[0] else data
    data = data._neg_view() if bits[1] else data
    return _as(cls, data, needs_grad)


def sparse_tensor(layout: str, parts: list[Tensor], shape: Any, coalesced: bool, cls: type, needs_grad: bool) -> Tensor:
    if layout == "sparse_coo":
        data = torch.sparse_coo_tensor(parts[0], parts[1], shape, check_invariants=False, is_coalesced=coalesced)
    else:
        compressed, plain, values = parts
        options = {"layout": getattr(torch, layout), "device": values.device, "check_invariants": False}
        data = torch.sparse_compressed_tensor(compressed, plain, values, shape, **options)
    return TARGET.get().adopt(_as(cls, data, needs_grad), parts[-1])


def _as(cls: type, data: Tensor, needs_grad: bool) -> Tensor:
    return data.requires_grad_(needs_grad) if cls is Tensor else Tensor._make_subclass(cls, data, needs_grad)


def set_tensor_state(target: Tensor, state: dict[str, Any]) -> None:
    vars(target).update(state["attributes"])
    loader = TARGET.get()
    if isinstance(state["grad"], Missing):
        loader.note("Some gradients had not been copied; they are None until the next backward pass.")
    elif state["grad"] is not None:
        target.grad = state["grad"]
    for hook in state["hooks"]:
        target.register_hook(hook)
    if state["graph"] and loader.replaying:
        text = f"`{state['graph']}` has an autograd graph from an earlier cell, and backward stopped there."
        target.register_hook(lambda _: loader.note(text))


def array(span: int, dtype: np.dtype, shape: Any, strides: Any, offset: int, writeable: bool) -> np.ndarray:
    result: np.ndarray = np.ndarray(shape, dtype, as_bytes(TARGET.get().storage(span)).numpy(), offset, strides)
    result.flags.writeable = writeable
    return result


def mapped_array(file: str, mode: str, start: int, size: int, *layout: Any) -> np.ndarray:
    mode = "r" if mode == "r" else "c" if mode == "c" or TARGET.get().replaying else "r+"
    whole = np.memmap(file, np.uint8, mode, start, (size,))  # type: ignore[call-overload]
    dtype, shape, strides, offset = layout
    result = np.ndarray.__new__(np.memmap, shape, dtype, whole, offset, strides)
    result.__array_finalize__(whole)
    return result


def generator(device: str, seed: int, state: bytes) -> torch.Generator:
    if device != "cpu" and TARGET.get().replaying:
        return torch.Generator(device).manual_seed(seed)
    return torch.Generator(device).set_state(state_tensor(state))


def cuda_handle(name: str, options: dict[str, Any]) -> Any:
    return getattr(torch.cuda, name)(**options)


def script(saved: bytes, tensors: dict[str, Tensor], training: bool) -> Any:
    module = torch.jit.load(io.BytesIO(saved), map_location="cpu").train(training)
    for path, value in tensors.items():
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, module), name, value)
    return module


def function(code: types.CodeType, module: str, closure: tuple[types.CellType, ...] | None) -> Any:
    """Bound to its module's live globals, so that `global` and rebinding work as they did."""
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def set_function_state(target: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(target, name, value)


def cell() -> types.CellType:
    return types.CellType()


def set_cell(target: types.CellType, contents: tuple[Any]) -> None:
    target.cell_contents = contents[0]


def cached(wrapped: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(wrapped)


def blank(cls: Any) -> Any:
    return cls.__new__(cls)


def set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    object.__getattribute__(target, "__dict__").update(attributes)


def stream(name: str) -> Any:
    return getattr(sys, name)


def file(path: str, mode: str, encoding: str | None, position: int | None) -> Any:
    """`position` is None for a file that was open for writing."""
    if position is None and not TARGET.get().replaying:
        return Missing(f"{path} was open for writing")
    reopened = open(path, mode, encoding=encoding)  # noqa: SIM115
    if position is not None:
        reopened.seek(position)
    return reopened


def closed_file() -> Any:
    with io.StringIO() as closed:
        return closed


def database(path: str, dump: str | None, row_factory: Any) -> sqlite3.Connection:
    connection = sqlite3.connect(path if dump is None else ":memory:", check_same_thread=False)
    if dump is not None:
        connection.executescript(dump)
    connection.row_factory = row_factory
    return connection


def progress_bar(iterable: Any, total: int | None) -> Any:
    return importlib.import_module("tqdm").tqdm(iterable, total=total, disable=True)


def dead_reference() -> Any:
    return lambda: None
