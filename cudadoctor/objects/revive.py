"""The functions that a state's pickles call. A file names each by its tag, so tags and arguments must never change.

They import torch and NumPy themselves, since taking a checkpoint needs their names and must import neither.
"""

from __future__ import annotations

import contextvars
import functools
import importlib
import io
import itertools
import sqlite3
import sys
import threading
import types
from typing import TYPE_CHECKING, Any, Protocol

from ..program import MAIN, Program
from .buffers import as_bytes, state_tensor
from .substitutes import Inert, Missing, Unavailable

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor


class Target(Protocol):
    """What differs between a replay and a restore."""

    replaying: bool
    program: Program

    def storage(self, span: int) -> torch.UntypedStorage: ...
    def bulk(self, number: int) -> Any: ...
    def note(self, text: str) -> None: ...
    def adopt(self, tensor: Tensor, like: Tensor) -> Tensor: ...


TARGET: contextvars.ContextVar[Target] = contextvars.ContextVar("target")


def same(value: Any) -> Any:
    return value


def attribute(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def bulk(number: int) -> Any:
    return TARGET.get().bulk(number)


def tensor(
    span: int, dtype: torch.dtype, layout: tuple[Any, ...], bits: tuple[bool, bool], cls: type, needs_grad: bool
) -> Tensor | Missing:
    import torch

    try:
        storage = TARGET.get().storage(span)
    except Unavailable as error:
        return Missing(str(error))
    data = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
    data = data.conj() if bits[0] else data
    data = data._neg_view() if bits[1] else data
    return _as(cls, data, needs_grad)


def sparse_tensor(layout: str, parts: list[Tensor], shape: Any, coalesced: bool, cls: type, needs_grad: bool) -> Tensor:
    import torch

    if layout == "sparse_coo":
        data = torch.sparse_coo_tensor(parts[0], parts[1], shape, check_invariants=False, is_coalesced=coalesced)
    else:
        compressed, plain, values = parts
        options = {"layout": getattr(torch, layout), "device": values.device, "check_invariants": False}
        data = torch.sparse_compressed_tensor(compressed, plain, values, shape, **options)
    return TARGET.get().adopt(_as(cls, data, needs_grad), parts[-1])


def _as(cls: type, data: Tensor, needs_grad: bool) -> Tensor:
    from torch import Tensor

    return data.requires_grad_(needs_grad) if cls is Tensor else Tensor._make_subclass(cls, data, needs_grad)


def set_tensor(target: Tensor | Missing, state: dict[str, Any]) -> None:
    if isinstance(target, Missing):
        return
    vars(target).update(state["attributes"])
    loader = TARGET.get()
    if isinstance(state["grad"], Missing):
        loader.note("Some gradients were not copied. They are `None` until you next call `backward()`.")
    elif state["grad"] is not None:
        target.grad = state["grad"]
    for hook in state["hooks"]:
        target.register_hook(hook)
    if state["graph"] and loader.replaying:
        text = f"`{state['graph']}` was computed in an earlier cell, so `backward()` did not go back past it."
        target.register_hook(lambda _: loader.note(text))


def array(span: int, dtype: np.dtype, shape: Any, strides: Any, offset: int, writeable: bool) -> np.ndarray:
    import numpy as np

    result: np.ndarray = np.ndarray(shape, dtype, as_bytes(TARGET.get().storage(span)).numpy(), offset, strides)
    result.flags.writeable = writeable
    return result


def small_array(dtype: np.dtype, shape: tuple[int, ...], data: bytes) -> np.ndarray:
    import numpy as np

    return np.frombuffer(data, dtype).reshape(shape).copy()


def mapped_array(file: str, mode: str, start: int, size: int, *layout: Any) -> np.ndarray:
    import numpy as np

    mode = "r" if mode == "r" else "c" if mode == "c" or TARGET.get().replaying else "r+"
    whole = np.memmap(file, np.uint8, mode, start, (size,))  # type: ignore[call-overload]
    dtype, shape, strides, offset = layout
    result = np.ndarray.__new__(np.memmap, shape, dtype, whole, offset, strides)
    result.__array_finalize__(whole)
    return result


def generator(device: str, seed: int, state: bytes) -> torch.Generator:
    import torch

    if device != "cpu" and TARGET.get().replaying:
        return torch.Generator(device).manual_seed(seed)
    return torch.Generator(device).set_state(state_tensor(state))


def cuda_handle(name: str, options: dict[str, Any]) -> Any:
    return attribute("torch.cuda", name)(**options)


def script(saved: bytes, tensors: dict[str, Tensor], training: bool) -> Any:
    import torch

    module = torch.jit.load(io.BytesIO(saved), map_location="cpu").train(training)
    for path, value in tensors.items():
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, module), name, value)
    return module


def function(code: types.CodeType, module: str, closure: tuple[types.CellType, ...] | None) -> Any:
    """A function that uses its module's live globals, so that `global` and new values work as they did."""
    namespace = TARGET.get().program.namespace if module == MAIN else vars(importlib.import_module(module))
    return types.FunctionType(code, namespace, closure=closure)


def method(function: Any, owner: Any) -> Any:
    return types.MethodType(function, owner)


def set_function(target: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(target, name, value)


def cell() -> types.CellType:
    return types.CellType()


def set_cell(target: types.CellType, contents: tuple[Any]) -> None:
    target.cell_contents = contents[0]


def cached(wrapped: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(wrapped)


def lock(name: str) -> Any:
    return getattr(threading, name)()


def blank(cls: Any, base: Any = None) -> Any:
    return (base or cls).__new__(cls)


def new(cls: Any, *args: Any) -> Any:
    return cls.__new__(cls, *args)


def shared_state(cls: Any) -> Any:
    state = object.__new__(cls)
    state.__dict__ = cls._shared_state
    return state


def set_dict(target: Any, attributes: dict[str, Any]) -> None:
    """The very dict, which may be shared, or be the object itself."""
    object.__setattr__(target, "__dict__", attributes)


def set_items(container: Any, items: list[Any]) -> None:
    container.update(items)


def set_contents(target: Any, base: Any, items: list[Any]) -> None:
    """Fills a container through its base type. For a dict, `items` are its keys and then its values."""
    if issubclass(base, dict):
        for key, value in zip(items, items[len(items) // 2 :]):
            base.__setitem__(target, key, value)
    elif items and base is not tuple:
        (base.update if base is set else base.extend)(target, items)


def set_everything(target: Any, state: tuple[dict[str, Any], dict[str, Any], Any, list[Any]]) -> None:
    attributes, slots, base, items = state
    if attributes:
        set_attributes(target, attributes)
    for name, value in slots.items():
        object.__setattr__(target, name, value)
    set_contents(target, base, items)


def set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    object.__getattribute__(target, "__dict__").update(attributes)


def stream(name: str) -> Any:
    return getattr(sys, name)


def file(path: str, mode: str, encoding: str | None, position: int | None) -> Any:
    """Opens a file again. `position` is None for a file that was open for writing."""
    if position is None and not TARGET.get().replaying:
        return Inert()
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


def loader_iterator(dataset: Any, order: Any, batching: tuple[int, bool] | None, done: int, *rest: Any) -> Any:
    """An iterator for the rest of an epoch.

    `order` gives single indices if there is a `batching` (a size, and whether to drop the last), or else batches.
    """
    from torch.utils.data import BatchSampler

    batches = BatchSampler(order, *batching) if batching else order
    return resumed_iterator(dataset, list(itertools.islice(batches, done, None)) if done else batches, *rest)


def resumed_iterator(dataset: Any, batches: Any, collate: Any, workers: int) -> Any:
    import torch

    if workers:
        TARGET.get().note(
            "A DataLoader in the middle of an epoch went on without its workers, so random transforms may differ."
        )
    options = {"batch_sampler": batches, "collate_fn": collate, "generator": torch.Generator()}
    return iter(torch.utils.data.DataLoader(dataset, **options))


class RestartedWorkers:
    """What takes the place of a DataLoader's persistent workers.

    It starts new ones when the loader is first iterated.
    """

    def _reset(self, loader: Any) -> None:
        import torch

        # Starting workers draws a seed, which running ones would not have: that would change the shuffle.
        generator = loader.generator or torch.default_generator
        states = generator.get_state(), torch.get_rng_state()
        loader._iterator = loader._get_iterator()
        generator.set_state(states[0])
        torch.set_rng_state(states[1])
        loader._iterator._reset(loader)


BY_TAG: dict[str, Any] = {
    "same": same,
    "attribute": attribute,
    "bulk": bulk,
    "tensor": tensor,
    "sparse_tensor": sparse_tensor,
    "set_tensor": set_tensor,
    "array": array,
    "small_array": small_array,
    "mapped_array": mapped_array,
    "generator": generator,
    "cuda_handle": cuda_handle,
    "script": script,
    "function": function,
    "method": method,
    "set_function": set_function,
    "cell": cell,
    "set_cell": set_cell,
    "cached": cached,
    "lock": lock,
    "blank": blank,
    "new": new,
    "shared_state": shared_state,
    "set_dict": set_dict,
    "set_items": set_items,
    "set_everything": set_everything,
    "set_attributes": set_attributes,
    "stream": stream,
    "file": file,
    "closed_file": closed_file,
    "database": database,
    "progress_bar": progress_bar,
    "dead_reference": dead_reference,
    "loader_iterator": loader_iterator,
    "resumed_iterator": resumed_iterator,
    "restarted_workers": RestartedWorkers,
    "missing": Missing,
    "inert": Inert,
}

# Format 1 named them as Python does. Those of its module `revive` that are not listed had their tags as their names.
_FORMAT_1_TAGS = {
    "revive.set_tensor_state": "set_tensor",
    "revive.set_function_state": "set_function",
    "substitutes.Missing": "missing",
    "substitutes.Inert": "inert",
    "dataloaders.resumed": "resumed_iterator",
    "dataloaders.RestartedWorkers": "restarted_workers",
    "accelerate.shared": "shared_state",
    "accelerate.set_shared": "set_attributes",
}


def named_in_format_1(module: str, name: str) -> Any:
    """The reviver that had this name, or None if the name is not one of ours."""
    package, _, file = module.rpartition(".")
    if package != "cudadoctor.snapshot":
        return None
    return BY_TAG.get(_FORMAT_1_TAGS.get(f"{file}.{name}", name if file == "revive" else ""))
