"""For each storage, the ops that wrote it, with their inputs and their stacks."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....advice.names import is_dense
from ....own_errors import harmless
from ....trails import Stack, stack_at
from ..cuda import marks
from ..operators import Operator
from . import sizes
from .kinds import Kind, filling_of, kind_of
from .regions import Region

_LARGE = 1 << 20
_MOST_BYTES = 96 << 20  # for small writes, and again for large ones, so that pictures cannot push the labels out
_LEAST_COST = 2 << 10
_LARGEST_OLD = 32 << 20
_MOST_WRITES, _MOST_CUTS, _CUTS_IN_A_ROW = 5_000, 1_000, 4
_CUTS = ("select", "unbind", "slice", "split", "split_with_sizes", "diagonal")


@dataclasses.dataclass(eq=False, slots=True)
class Past:
    """What has happened to one storage."""

    writes: list[Write] = dataclasses.field(default_factory=list)
    cuts: dict[Region, tuple[Stack, ...]] = dataclasses.field(default_factory=dict)
    """For a view of a part of it, where that part was cut out. The last cut comes first."""
    is_by_the_model: bool = False
    is_from_a_batch: bool = False
    is_lost: bool = False
    """Whether it has been overwritten since in a way that cannot be undone."""


@dataclasses.dataclass(eq=False, slots=True)
class Write:
    """One op's result."""

    info: Operator
    kind: Kind
    stack: Stack
    region: Region
    dtype: torch.dtype
    arguments: dict[str, Any] | None = None
    """By name, with a View for each tensor. None if they are not kept."""
    old: Tensor | None = None
    """What an op in place has overwritten."""
    filling: float = 0
    """The number that it fills in, if that is all that it does."""


class View(NamedTuple):
    """A tensor as it was at one moment. It keeps the storage alive, but not the tensor's autograd graph."""

    storage: torch.UntypedStorage
    dtype: torch.dtype
    region: Region
    past: Past
    version: int
    """How many writes its storage had had."""
    cuts: tuple[Stack, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> View:
        past, region = past_of(tensor), Region.of(tensor)
        return cls(tensor.untyped_storage(), tensor.dtype, region, past, len(past.writes), past.cuts.get(region, ()))

    def values_at(self, addresses: np.ndarray) -> Tensor | None:
        """The values that were at these addresses, if they can still be had."""
        flat = torch.empty(0, dtype=self.dtype, device="cpu").set_(self.storage)
        if self.past.is_lost or addresses.max(initial=-1) >= len(flat):
            return None
        values = flat[torch.from_numpy(addresses)]
        lowest, highest = addresses.min(initial=0), addresses.max(initial=0)
        for write in reversed(self.past.writes[self.version :]):
            if write.region.may_hold(lowest, highest):
                places = torch.from_numpy(write.region.places(addresses))
                if (is_inside := places >= 0).any():
                    if write.old is None or write.dtype is not self.dtype:
                        return None
                    values[is_inside] = write.old.reshape(-1)[places[is_inside]]
        return values

    def whole(self) -> Tensor | None:
        values = self.values_at(self.region.addresses(np.arange(self.region.size)))
        return None if values is None else values.reshape(self.region.shape)


def is_followable(tensor: Tensor) -> bool:
    """Whether its storage holds its values, as plain numbers."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.is_cpu and is_dense(tensor) and not (tensor.is_quantized or tensor.is_complex())


def past_of(tensor: Tensor) -> Past:
    home = marks.home(tensor)
    return home.get("_past") or home.setdefault("_past", Past())


class _Budget:
    """Lets go of what the oldest writes hold. That also ends the cycles which ops in place make."""

    def __init__(self) -> None:
        self._writes: collections.deque[tuple[Write, int]] = collections.deque()
        self._bytes = 0

    def add(self, write: Write, size: int) -> None:
        self._writes.append((write, size))
        self._bytes += size
        while self._bytes > _MOST_BYTES and len(self._writes) > 1:
            oldest, size = self._writes.popleft()
            oldest.arguments = oldest.old = None
            self._bytes -= size


class Record:
    """Notes each op while it is on. Call it with torch's function modes off."""

    def __init__(self) -> None:
        self.is_on = False
        self._is_open = False
        self._is_held: bool | None = None
        self._floor: FrameType | None = None
        self._small, self._large = _Budget(), _Budget()

    def switch(self, on: bool) -> None:
        self._is_open = on
        self.is_on = on if self._is_held is None else self._is_held

    @contextlib.contextmanager
    def held(self, on: bool, floor: FrameType | None = None) -> Iterator[None]:
        """A context in which it is on or off, whatever it is switched to. Stacks then end above `floor`."""
        before = self._is_held, self._floor
        self._is_held, self._floor = on, floor
        self.switch(self._is_open)
        try:
            yield
        finally:
            self._is_held, self._floor = before
            self.switch(self._is_open)

    def forget(self, tensors: list[Tensor]) -> None:
        """Takes note of a write that is not recorded."""
        for tensor in tensors:
            if past := marks.home(tensor).pop("_past", None):
                past.is_lost = True

    @harmless()
    def note_view(self, info: Operator, source: Tensor, result: Any) -> None:
        if not is_followable(source) or marks.is_weight(source):
            return
        stack = functools.cache(self._stack)
        past, whole = past_of(source), Region.of(source)
        if info.name == "lift_fresh" and not past.writes:
            past.writes.append(Write(info, Kind.FROM_PYTHON, stack(), whole, source.dtype))
            sizes.note_result(info, (), [], source, stack)
        earlier = past.cuts.get(whole, ())
        for view in filter(is_followable, marks.tensors_in([result])[:_MOST_CUTS]):
            sizes.note_view(source, view, stack)
            is_cut = info.name in _CUTS and view.numel() < source.numel()
            if is_cut or earlier:
                if len(past.cuts) > _MOST_CUTS:
                    past.cuts.clear()
                past.cuts[Region.of(view)] = (stack(), *earlier)[:_CUTS_IN_A_ROW] if is_cut else earlier

    @harmless()
    def note_sizes(self, info: Operator, args: Any, inputs: list[Tensor], result: Any) -> None:
        """Takes note of an op on placeholders, whose results have nothing but their sizes."""
        for tensor in filter(is_followable, marks.tensors_in([result])):
            sizes.note_result(info, args, inputs, tensor, self._stack)

    @harmless()
    def before(
        self, info: Operator, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]
    ) -> Callable[[Any], None] | None:
        """Takes note of an op that is about to run. Call what this returns on its result. None is for an error."""
        written = info.written(args, kwargs)
        is_by_the_model = torch._C._current_autograd_node() is not None or any(map(_is_by_the_model, inputs))
        is_by_the_model &= not info.reads_only_shape
        named = dict(zip(info.arguments, args)) | kwargs
        kind = kind_of(info, named) if all(map(is_followable, inputs)) else Kind.OTHER
        arguments = {name: _as_it_is(one) for name, one in named.items()} if kind.reads_its_arguments else None
        is_from_a_batch = any(past_of(one).is_from_a_batch for one in inputs if is_followable(one))
        old = None
        if len(written) == 1 and _is_worth_undoing(written[0], is_by_the_model) and "out" not in named:
            old = written[0].detach().clone(memory_format=torch.contiguous_format)
        else:
            self.forget(written)

        @harmless()
        def after(result: Any) -> None:
            stack = self._stack()
            homes = {id(marks.home(one)) for one in inputs}
            new = [one for one in marks.tensors_in([result]) if id(marks.home(one)) not in homes]
            for tensor in filter(is_followable, new):
                sizes.note_result(info, args, inputs, tensor, lambda: stack)
            for tensor in filter(is_followable, [*new, *written]):
                write = Write(info, kind, stack, Region.of(tensor), tensor.dtype)
                if kind is Kind.FILL:
                    write.filling = filling_of(info, named)
                past = past_of(tensor)
                past.is_from_a_batch |= is_from_a_batch
                if is_by_the_model and tensor.is_floating_point():
                    write.kind, past.is_by_the_model = Kind.BY_THE_MODEL, True
                elif arguments or old is not None:
                    write.arguments, write.old = arguments, old
                    size = write.region.distinct * tensor.itemsize
                    (self._large if size > _LARGE else self._small).add(write, size + _LEAST_COST)
                past.writes.append(write)

        return after

    def _stack(self) -> Stack:
        return stack_at(sys._getframe(1), self._floor)


def _is_by_the_model(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return False
    past = marks.home(tensor).get("_past")
    return marks.is_weight(tensor) or tensor.requires_grad or bool(past and past.is_by_the_model)


def _is_worth_undoing(target: Tensor, is_by_the_model: bool) -> bool:
    if not is_followable(target) or (is_by_the_model and target.is_floating_point()):
        return False
    return target.nbytes <= _LARGEST_OLD and len(past_of(target).writes) < _MOST_WRITES


def _as_it_is(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return View.of(argument)
    return list(map(_as_it_is, argument)) if type(argument) in (list, tuple) else argument


RECORD = Record()
