"""The ops that lead from a batch to its checks, with a hole for each whole number. They can run on another batch."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .....rules import Requirement
from ...cuda import marks
from ...loaders import Path
from ...operators import Operator


@dataclass(frozen=True)
class Slot:
    """A tensor that is a field of the batch, or the result of an op."""

    number: int


@dataclass(frozen=True)
class Hole:
    """A whole number, which may depend on the batch's shape."""

    number: int


@dataclass(frozen=True)
class Constant:
    """A tensor that is the same in every step."""

    identity: Hashable
    tensor: Tensor = field(compare=False)


@dataclass(frozen=True)
class Op:
    """One op, with its arguments as tuples."""

    info: Operator
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[Slot, ...]
    answer: bool | int | None
    """What Python was told, if it asked. The program does not apply to a batch with another answer."""
    serves_data: bool
    """False if it serves only checks that depend on nothing but the batch's shape."""


@dataclass(frozen=True)
class Check:
    """What a rule requires of a tensor. Its bounds may be holes."""

    tensor: Slot | Constant
    requirement: Requirement
    serves_data: bool
    route: Hashable = field(compare=False)


class Rejection(NamedTuple):
    """A check that a batch has failed."""

    route: Hashable
    tensor: Tensor
    requirement: Requirement


@dataclass(frozen=True)
class Program:
    """The steps, in their order. The first slots are the batch's fields."""

    fields: tuple[Path, ...]
    steps: tuple[Op | Check, ...]
    writes: bool
    draws: bool

    @property
    def routes(self) -> set[Hashable]:
        return {step.route for step in self.steps if isinstance(step, Check)}

    def filled(self, numbers: Sequence[int]) -> Program:
        """The program with these numbers in its holes."""
        steps = [
            replace(step, args=_filled(step.args, numbers), kwargs=_filled(step.kwargs, numbers))
            if isinstance(step, Op)
            else replace(step, requirement=Requirement(*_filled(tuple(step.requirement), numbers)))
            for step in self.steps
        ]
        return replace(self, steps=tuple(steps))

    def for_data_only(self) -> Program:
        """The part that must run again for another batch of the same shape."""
        return replace(self, steps=tuple(step for step in self.steps if step.serves_data))

    def run(self, fields: dict[Path, Tensor]) -> list[Rejection] | None:
        """The checks that fail, or None if the program does not apply to this batch. It changes nothing."""
        slots = {at: fields[path].clone() if self.writes else fields[path] for at, path in enumerate(self.fields)}
        rejections = []
        with torch.random.fork_rng(devices=[]) if self.draws else contextlib.nullcontext():
            for step in self.steps:
                try:
                    if isinstance(step, Check):
                        tensor = _given(step.tensor, slots)
                        if tensor.numel() and not step.requirement.holds(tensor):
                            rejections.append(Rejection(step.route, tensor, step.requirement))
                    elif not _run(step, slots):
                        return None
                except (RuntimeError, LookupError, ValueError, TypeError):
                    if not rejections:  # otherwise an op was given that bad value, or needs the result of one that was
                        return None
        return rejections


def _run(op: Op, slots: dict[int, Tensor]) -> bool:
    result = op.info.run(*_given(op.args, slots), **{name: _given(value, slots) for name, value in op.kwargs})
    if op.answer is not None:
        return result == op.answer
    slots.update(zip((slot.number for slot in op.results), marks.tensors_in([result]), strict=True))
    return True


def _filled(value: Any, numbers: Sequence[int]) -> Any:
    if type(value) is Hole:
        return numbers[value.number]
    return tuple(_filled(item, numbers) for item in value) if type(value) is tuple else value


def _given(value: Any, slots: dict[int, Tensor]) -> Any:
    kind = type(value)
    if kind is Slot:
        return slots[value.number]
    if kind is tuple:
        return [_given(item, slots) for item in value]
    return value.tensor if kind is Constant else value
