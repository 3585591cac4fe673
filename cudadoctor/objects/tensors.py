"""Recipes for torch's own types. A tensor is read through its base class, so that no subclass's code runs."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..moment.copies.budget import Rank
from . import dataloaders, revive
from .kinds import Kind
from .substitutes import CannotCopy

if TYPE_CHECKING:
    from .pure import Reader, Recipe

_LARGEST_SCRIPT = 256 << 20
_Base: Any = torch._C.TensorBase
_device, _dtype, _layout, _grad, _hooks, _is_leaf, _is_nested, _is_quantized, _needs_grad, _version = (
    vars(_Base)[name].__get__
    for name in (
        *("device", "dtype", "layout", "grad", "_backward_hooks", "is_leaf"),
        *("is_nested", "is_quantized", "requires_grad", "_version"),
    )
)
_name_of = functools.cache(str)


def recipe_for(kind: Kind) -> Recipe | None:
    cls = kind.cls
    if "torch.nn.parameter.UninitializedTensorMixin" in kind.lineage:
        return lambda lazy, _: (cls, (_needs_grad(lazy),))
    if issubclass(cls, Tensor):
        # A wrapper, such as a quantized weight, is native. The tensors inside it are copied like any others.
        return tensor if cls.__torch_dispatch__ is Tensor.__torch_dispatch__ else None
    if issubclass(cls, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        return _script
    if issubclass(cls, torch.utils.data.dataloader._BaseDataLoaderIter):
        return dataloaders.iterator
    return _EXACT.get(cls)


def tensor(item: Tensor, reader: Reader) -> Any:
    device, attributes = _name_of(_device(item)), object.__getattribute__(item, "__dict__")
    if attributes.get("is_paged"):  # bitsandbytes's, which only looks as if it were on the CPU
        raise CannotCopy("it is paged GPU memory")
    if device == "meta":
        return Tensor.__reduce_ex__(item, 4)
    if not device.startswith(("cpu", "cuda")) or _is_nested(item) or _is_quantized(item):
        raise NotImplementedError  # so torch's own way is tried, when the state is written
    build: Any
    if (layout := _layout(item)) is torch.strided:
        span, bits = reader.span_of(_Base.untyped_storage(item), device), (_Base.is_conj(item), _Base.is_neg(item))
        build, arguments = revive.tensor, (span, _dtype(item), _place(item), bits)
    else:
        is_coalesced = layout is torch.sparse_coo and _Base.is_coalesced(item)
        name = str(layout).removeprefix("torch.")
        build, arguments = revive.sparse_tensor, (name, _dense_parts(item), _Base.size(item), is_coalesced)  # type: ignore[assignment]
    is_leaf, hooks = _is_leaf(item), _hooks(item)
    grad, whole = _grad(item) if is_leaf else None, (*arguments, type(item), _needs_grad(item))
    if grad is None and is_leaf and not (attributes or hooks):
        return build, whole
    state = {
        "attributes": dict(attributes),
        "grad": grad,
        "hooks": list(hooks.values()) if hooks else (),
        "graph": None if is_leaf else reader.variable,
    }
    return build, whole, state, None, None, revive.set_tensor


def _place(item: Tensor) -> tuple[Any, ...]:
    return _Base.storage_offset(item), tuple(_Base.size(item)), _Base.stride(item)


def is_view_of(item: Any, storage: Any, place: tuple[Any, ...]) -> bool:
    """Whether it shows that part of that storage. A tensor takes no weak reference, so this stands for one."""
    return _layout(item) is torch.strided and _Base.untyped_storage(item) is storage and _place(item) == place


def standing_of(item: Tensor, arguments: tuple[Any, ...], role: Rank | None) -> tuple[Rank, int]:
    """A tensor's rank and version, given its recipe's arguments and the rank that its place gives it, if any."""
    _, dtype, _, _, cls, needs_grad = arguments
    if issubclass(cls, torch.nn.Parameter):
        rank = Rank.TRAINABLE if needs_grad else Rank.FROZEN
    elif role in (Rank.GRADIENTS, Rank.OPTIMIZER) and not needs_grad:
        rank = role
    elif not (dtype.is_floating_point or dtype.is_complex):
        rank = Rank.INTEGERS
    else:
        rank = Rank.TRAINABLE if role is Rank.TRAINABLE or (needs_grad and _is_leaf(item)) else Rank.OTHER
    return rank, 0 if _Base.is_inference(item) else _version(item)


def _dense_parts(item: Tensor) -> list[Tensor]:
    """The strided tensors that hold a sparse one's data."""
    item = _Base.detach(item)
    if item.is_sparse:
        return [item._indices(), item._values()]
    if item.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [item.crow_indices(), item.col_indices(), item.values()]
    return [item.ccol_indices(), item.row_indices(), item.values()]


_saved_scripts: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


def _script(script: Any, _: Reader) -> Any:
    """The recipe for a TorchScript module. TorchScript's code is saved once, and its tensors travel like any others."""
    is_module = isinstance(script, torch.nn.Module)
    tensors = {**dict(script.named_parameters()), **dict(script.named_buffers())} if is_module else {}
    if script not in _saved_scripts:
        if sum(one.nbytes for one in tensors.values()) > _LARGEST_SCRIPT:
            raise CannotCopy("it is a large TorchScript module")
        _saved_scripts[script] = script.save_to_buffer()
    return revive.script, (_saved_scripts[script], tensors, is_module and script.training)


def _generator(generator: torch.Generator, _: Reader) -> Any:
    return revive.generator, (str(generator.device), generator.initial_seed(), bytes(generator.get_state().tolist()))


_EXACT: dict[Any, Recipe] = {
    torch.Generator: _generator,
    torch.cuda.Stream: lambda *_: (revive.cuda_handle, ("Stream", {})),
    torch.cuda.Event: lambda *_: (revive.cuda_handle, ("Event", {"enable_timing": True})),
}
