"""Follows values back through copies, moves and selections of rows, to the tensor that they were first in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....advice import Layout
from ....rules.indexing import MASK_TYPES
from ..checking.operators import Operator
from ..cuda import marks

_COPYING_OPS = frozenset({"_to_copy", "clone", "index", "index_select"})
_REARRANGING_OPS = _COPYING_OPS | {"constant_pad_nd", "repeat", "flip", "roll", "_unsafe_view"}
_LARGEST, _LONGEST_CHAIN = 1 << 22, 6


class _Copy(NamedTuple):
    """How a dense tensor was filled."""

    source: Layout
    rows: Tensor | None
    """Those of the source that were taken, if not all."""
    earlier: _Copy | None
    depth: int


class Ancestor(NamedTuple):
    """A storage that a tensor's values were in."""

    storage: torch.UntypedStorage | None
    """None if it has been freed."""
    addresses: Tensor
    """Where each of the tensor's elements was in that storage."""
    was_selected_from: bool


def note(info: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """Records where an op's result came from. Call it after each op that has really run."""
    is_filtered = info.name == "index" and any(one.dtype in MASK_TYPES for one in marks.tensors_in(args[1:2]))
    if info.name in _REARRANGING_OPS and isinstance(result, Tensor) and not is_filtered:
        marks.home(result)["_computation"] = computation_of(args[0])
        if info.name in _COPYING_OPS:
            _note_copy(info.name, args, result)
    else:
        for tensor in (*marks.tensors_in([result]), *info.written(args, kwargs)):
            marks.home(tensor)["_computation"] = object()


def computation_of(tensor: Tensor) -> object:
    """A token for the last op that may have changed or filtered its values. Copies share it."""
    return marks.home(tensor).get("_computation")


def _note_copy(name: str, args: tuple[Any, ...], result: Tensor) -> None:
    source, rows = args[0], None
    if result.requires_grad or not (_is_dense(source) and _is_dense(result) and result.is_contiguous()):
        return
    if name == "index" and len(args[1]) == 1 and args[1][0].dtype in (torch.int64, torch.int32):
        rows = args[1][0]
    elif name == "index_select" and args[1] == 0 and source.dim():
        rows = args[2]
    elif name.startswith("index"):
        return
    earlier = marks.home(source).get("_copy")
    earlier = earlier if earlier and earlier.depth < _LONGEST_CHAIN else None
    marks.home(result)["_copy"] = _Copy(Layout.of(source), rows, earlier, earlier.depth + 1 if earlier else 0)


def ancestors(tensor: Tensor) -> Iterator[Ancestor]:
    """The storages that a tensor's values were in, its own first. They may have changed, so the caller must compare."""
    if not _is_dense(tensor) or tensor.numel() > _LARGEST:
        return
    addresses = _addresses(Layout.of(tensor), torch.arange(tensor.numel(), device="cpu"))
    yield Ancestor(tensor.untyped_storage(), addresses, was_selected_from=False)
    copy = marks.home(tensor).get("_copy")
    while copy:
        if copy.rows is not None:
            width = torch.Size(copy.source.shape[1:]).numel()
            addresses = copy.rows.reshape(-1)[addresses // width] % copy.source.shape[0] * width + addresses % width
        addresses = _addresses(copy.source, addresses)
        yield Ancestor(copy.source.storage(), addresses, copy.rows is not None)
        copy = copy.earlier


def places_in(holder: Tensor, ancestor: Ancestor) -> Tensor | None:
    """The row-major place in `holder` of each element, if they all lie in it."""
    if not _is_dense(holder) or holder.untyped_storage() is not ancestor.storage or not holder.numel():
        return None
    rest, places = ancestor.addresses - holder.storage_offset(), torch.zeros_like(ancestor.addresses)
    for axis in sorted(range(holder.dim()), key=holder.stride().__getitem__, reverse=True):
        if holder.stride(axis) and holder.shape[axis] > 1:
            at, rest = rest // holder.stride(axis), rest % holder.stride(axis)
            if at.min() < 0 or at.max() >= holder.shape[axis]:
                return None
            places += at * holder.shape[axis + 1 :].numel()
    return None if rest.any() else places


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and torch._C._has_storage(tensor)


def _addresses(layout: Layout, places: Tensor) -> Tensor:
    addresses = torch.full_like(places, layout.offset)
    for size, stride in zip(reversed(layout.shape), reversed(layout.strides)):
        addresses += places % size * stride
        places = places // size
    return addresses
