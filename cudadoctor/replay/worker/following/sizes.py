"""For each axis of a tensor, the weight or the call that its size comes from."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ....advice import HeldSize, MadeSize
from ....advice.names import is_dense
from ....trails import Stack
from ..cuda import marks
from ..operators import Operator

Origin = MadeSize | HeldSize
_MULTIPLIES = re.compile(r"(add|b|badd)?mm")


def origin_of(tensor: Tensor, axis: int) -> Origin:
    is_a_weight = marks.is_weight(tensor)
    noted = None if is_a_weight else _noted(tensor).get(_key(tensor, axis))
    return noted or HeldSize(weakref.ref(tensor.untyped_storage()), tensor.stride(axis), is_a_weight)


def limit_origin(info: Operator, args: Any, index: Tensor, size: int) -> Origin | None:
    """The origin of the size that an op checks an index against."""
    named = dict(zip(info.arguments, args))
    sized = next((named[name] for name in ("self", "weight", "log_probs") if name in named), None)
    if info.name.lstrip("_").startswith("embedding"):
        sized = args[0]
    if not (isinstance(sized, Tensor) and is_dense(sized) and sized.dim()):
        return None
    if "dim" in named:
        axes = [named["dim"]]
    elif info.is_advanced_index:
        axes = [at for at, one in enumerate(args[1]) if one is index]
    elif "nll_loss" in info.name:
        axes = [min(1, sized.dim() - 1)]
    else:
        axes = [-1 if "loss" in info.name else 0]
    return next((origin_of(sized, axis % sized.dim()) for axis in axes if sized.shape[axis] == size), None)


def note_view(source: Tensor, view: Tensor, stack: Callable[[], Stack]) -> None:
    kept = {_key(source, axis) for axis in range(source.dim())}
    for axis, size in enumerate(view.shape):
        if size > 1 and (key := _key(view, axis)) not in kept:
            _noted(source)[key] = MadeSize(stack(), axis, view.dim())


def note_result(info: Operator, args: Any, inputs: list[Tensor], result: Tensor, stack: Callable[[], Stack]) -> None:
    inputs = [] if info.name.startswith("new_") else list(filter(is_dense, inputs))
    noted = _noted(result)
    for axis, size in enumerate(result.shape):
        sources = (
            origin_of(one, at) for one, at in _sources(info, args, inputs, result, axis) if one.shape[at] == size
        )
        origin = max(sources, key=_is_explained, default=None) or MadeSize(stack(), axis, result.dim())
        if size != 1 or (isinstance(origin, HeldSize) and origin.is_weight):  # axes of size 1 cannot be told apart
            noted[_key(result, axis)] = origin


def _sources(info: Operator, args: Any, inputs: list[Tensor], result: Tensor, axis: int) -> list[tuple[Tensor, int]]:
    """The axes of an op's inputs that one of its result's may be."""
    from_the_end = axis - result.dim()
    if _MULTIPLIES.fullmatch(info.name) and len(inputs) > 1:
        factor = inputs[-1 if from_the_end == -1 else -2]
        return [(factor, factor.dim() + from_the_end)]
    if info.name == "convolution":
        return [(args[1], int(args[6]))] if axis == 1 else [(args[0], axis)]
    if info.name == "embedding":
        return [(args[0], 1)] if from_the_end == -1 else [(args[1], axis)]
    size = result.shape[axis]
    found = []
    for one in inputs:
        alike = [at for at, own in enumerate(one.shape) if own == size]
        is_aligned = one.dim() <= result.dim() and one.dim() + from_the_end in alike
        if is_aligned or (len(alike) == 1 and one.dim() != result.dim()):
            found.append((one, one.dim() + from_the_end if is_aligned else alike[0]))
    return found


def _is_explained(origin: Origin) -> bool:
    return isinstance(origin, MadeSize) or origin.is_weight


def _noted(tensor: Tensor) -> dict[tuple[int, int], Origin]:
    return marks.home(tensor).setdefault("_sizes", {})


def _key(tensor: Tensor, axis: int) -> tuple[int, int]:
    """What an axis keeps in every view of the same storage that has it."""
    size = tensor.shape[axis]
    return size, tensor.stride(axis) if size > 1 else 0
