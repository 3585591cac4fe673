"""All that a module's call can depend on, short of its tensors' values, as a key."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .....program import is_users_code
from ...cuda import marks

PLAIN_TYPES = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_CONTAINERS = frozenset({list, dict, set, collections.deque, collections.defaultdict, collections.Counter})
_FEW = 8


class Opaque(Exception):
    """An argument, such as a cache, may hold anything."""


class Surroundings:
    """The weights of a module, and the variables outside it that the user's `forward` methods use."""

    def __init__(self, module: nn.Module) -> None:
        """It does not keep the module alive."""
        self.weights = list(module.parameters())
        self._readers = [read for cls in set(map(type, module.modules())) for read in _outer_variables(cls)]

    def situation(self, is_training: bool, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Hashable:
        """The key for a call. It adds the call's tensors to `inputs`. Call it with torch's function modes off."""
        return (
            is_training,
            torch.is_grad_enabled() and self.trainable_weight() is not None,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            _signature(args, inputs),
            _signature(kwargs, inputs),
            *(_glance(read()) for read in self._readers),
        )

    def trainable_weight(self) -> Tensor | None:
        return next((weight for weight in self.weights if weight.requires_grad), None)


def contents_of(module: nn.Module) -> list[Hashable]:
    """A key that changes when a module adds to a list or a dict of its own."""
    return [_glance(value) for value in vars(module).values() if type(value) in _CONTAINERS and value]


def _signature(value: Any, inputs: list[Tensor]) -> Hashable:
    kind = type(value)
    if kind in PLAIN_TYPES:
        return kind.__name__, value
    if isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested:
        inputs.append(value)
        own = marks.of(value)
        return value.shape, value.stride(), value.dtype, value.requires_grad, own.gpu, own.unknown
    if kind is dict:
        return tuple([(key, _signature(item, inputs)) for key, item in value.items()])
    if kind is tuple or kind is list:
        return kind.__name__, *[_signature(item, inputs) for item in value]
    raise Opaque


def _glance(value: Any) -> Hashable:
    """A number itself, or a container's length with its numbers if they are few."""
    if type(value) in PLAIN_TYPES:
        return value
    if type(value) not in _CONTAINERS:
        return None
    items = () if len(value) > _FEW else value.values() if isinstance(value, dict) else value
    return len(value), *[item for item in items if type(item) in PLAIN_TYPES]


def _outer_variables(cls: type[nn.Module]) -> Iterator[Callable[[], Any]]:
    forward = inspect.unwrap(cls.forward)
    if not (inspect.isfunction(forward) and is_users_code(forward.__code__.co_filename)):
        return
    for name in forward.__code__.co_names:
        if name in forward.__globals__:
            yield lambda name=name: forward.__globals__.get(name)  # type: ignore[misc]
    for cell in forward.__closure__ or ():
        yield lambda cell=cell: _held_by(cell)  # type: ignore[misc]


def _held_by(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it has no value yet
        return None
