"""The ops on data, in their order, while a step of a loop is being learned."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .....rules import Requirement
from ...cuda import marks
from ...following import is_followable
from ...operators import Operator, operator

_MOST_ENTRIES, _MOST_BYTES = 50_000, 512 << 20
ALL_VALUES = object()
"""The result of a call by which Python has read all the values of a tensor."""
# Keys in a storage's marks.
_BY_THE_MODEL, _CHOSEN_BY_THE_MODEL = "_by_the_model", "_chosen_by_the_model"


class Call(NamedTuple):
    """An op whose inputs were all data."""

    info: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def inputs(self) -> list[Tensor]:
        return marks.tensors_in((*self.args, *self.kwargs.values()))


class Checked(NamedTuple):
    """A tensor that a rule has checked."""

    tensor: Tensor
    requirement: Requirement
    route: Hashable
    line: str | None
    is_of_a_batch: bool
    position: int
    """On the tape."""


class Tape:
    """Keeps each op that has only data for its inputs. Call it with torch's function modes off."""

    def __init__(self) -> None:
        self.is_on = False
        self._calls: list[Call] = []
        self._start = self._bytes = 0

    @property
    def position(self) -> int:
        return self._start + len(self._calls)

    @property
    def is_full(self) -> bool:
        return len(self._calls) >= _MOST_ENTRIES or self._bytes >= _MOST_BYTES

    def since(self, position: int) -> list[Call]:
        return self._calls[position - self._start :]

    def keep_from(self, position: int | None) -> None:
        """Drops what came before a position, and goes on. With None it drops all, and stops."""
        self.is_on = position is not None
        end = self.position if position is None else position
        if end > self._start:
            self._calls, self._start = self.since(end), end
            self._bytes = sum(map(_size_of, self._calls))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_on, self.is_on = self.is_on, False
        try:
            yield
        finally:
            self.is_on = was_on

    def note(self, info: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        call = Call(info, args, kwargs, result)
        inputs = call.inputs
        if all(map(is_data, inputs)):
            if not self.is_full:
                self._calls.append(call)
                self._bytes += _size_of(call)
        elif not info.is_view:
            holds_data = any(map(_holds_data, inputs))
            for tensor in (*marks.tensors_in([result]), *info.written(args, kwargs)):
                home = marks.home(tensor)
                home[_BY_THE_MODEL] = True
                if holds_data and _is_whole(tensor):
                    home[_CHOSEN_BY_THE_MODEL] = True

    def note_reading(self, tensor: Tensor) -> None:
        """Notes that Python has taken a tensor's whole numbers, as a list or an array."""
        if self.is_on and _is_whole(tensor) and is_data(tensor):
            self.note(operator(torch.ops.aten._local_scalar_dense.default), (tensor,), {}, ALL_VALUES)


def is_data(tensor: Tensor) -> bool:
    """Whether it has values that owe nothing to a weight."""
    is_the_models = marks.is_weight(tensor) or tensor.requires_grad or _BY_THE_MODEL in marks.home(tensor)
    return not is_the_models and marks.is_real(tensor) and is_followable(tensor)


def is_chosen_by_the_model(tensor: Tensor) -> bool:
    """Whether it holds whole numbers of a batch that the model has picked out, as a detector picks its labels."""
    return _CHOSEN_BY_THE_MODEL in marks.home(tensor)


def _holds_data(tensor: Tensor) -> bool:
    is_of_a_batch = bool(marks.of(tensor).tickets) and is_data(tensor)
    return _is_whole(tensor) and (is_of_a_batch or is_chosen_by_the_model(tensor))


def _is_whole(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype is not torch.bool


def _size_of(call: Call) -> int:
    with torch._C.DisableTorchFunction():
        return 0 if call.info.is_view else sum(one.numel() * one.itemsize for one in marks.tensors_in([call.result]))


TAPE = Tape()
