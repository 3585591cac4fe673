"""What a loop does with any batch, from what it has done with a few."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable

import numpy as np
from torch import Tensor

from ...loaders import Path
from .programs import Program, Rejection
from .slicing import Lesson, Unfollowable

_STEPS_TO_TRUST = 3
_MOST_PLANS, _MOST_SHAPES = 16, 10_000

Shapes = tuple[tuple[int, ...], ...]


def shapes_of(fields: dict[Path, Tensor]) -> Shapes:
    return tuple([field.shape for field in fields.values()])


def _layout_of(fields: dict[Path, Tensor]) -> Hashable:
    return tuple([(path, field.dtype, field.dim()) for path, field in fields.items()])


def _sizes_in(shapes: Shapes) -> np.ndarray:
    """The numbers that code tends to work out from these shapes. The first, 0, stands for none."""
    sizes = [0]
    for shape in shapes:
        sizes += shape
        if len(shape) > 1:
            sizes += [shape[0] * shape[1], shape[0] * (shape[1] - 1), (shape[0] - 1) * shape[1], math.prod(shape)]
    return np.array([*sizes, *(-size for size in sizes[1:])], np.int64)  # an index may count from the end


class _Plan:
    """One program, and how its holes depend on the batch's shapes.

    Each hole may be any of the batch's sizes plus a constant. Each step rules some of those out. The plan fills its
    holes for a new shape only where all that are left agree, and never for a batch larger than any that it has seen.
    """

    def __init__(self, lesson: Lesson, shapes: Shapes) -> None:
        self.program = lesson.program
        self.steps = 0
        self._largest = abs(_sizes_in(shapes))
        self._offsets = self._offsets_in(lesson, shapes)
        self._is_possible = np.ones(self._offsets.shape, bool)
        self._numbers: dict[Shapes, list[int]] = {}
        self._times: collections.Counter[Shapes] = collections.Counter()
        self._filled: dict[Shapes, Program | None] = {}

    @property
    def signature(self) -> Hashable:
        """The same for two plans that make the same checks."""
        return self.program, tuple(np.where(self._is_possible[:, 0], self._offsets[:, 0], -1).tolist())

    def learn(self, lesson: Lesson, shapes: Shapes) -> bool:
        """Whether the step fits. It does not if its numbers depend on more than the shapes."""
        self.steps += 1
        self._times[shapes] += 1
        self._largest = np.maximum(self._largest, abs(_sizes_in(shapes)))
        fits = self._offsets == self._offsets_in(lesson, shapes)
        is_borne_out = (fits | ~self._is_possible).all()
        self._is_possible &= fits
        self._filled = {own: program for own, program in self._filled.items() if program and is_borne_out}
        return self._numbers.setdefault(shapes, lesson.numbers) == lesson.numbers

    def run(self, fields: dict[Path, Tensor], shapes: Shapes) -> list[Rejection] | None:
        if shapes in self._filled:
            program = self._filled[shapes]
            return program and program.run(fields)  # type: ignore[return-value]
        if len(self._filled) > _MOST_SHAPES:
            self._filled.clear()
        numbers = self._numbers_for(shapes)
        self._filled[shapes] = program = None if numbers is None else self.program.filled(numbers)
        if not program:
            return None
        rejections = program.run(fields)
        if rejections == [] and not program.draws:
            self._filled[shapes] = program.for_data_only()
        return rejections

    def _numbers_for(self, shapes: Shapes) -> list[int] | None:
        if not self._is_possible.any(1).all():
            return self._numbers[shapes] if self._times[shapes] > 1 else None
        sizes = _sizes_in(shapes)
        guesses = self._offsets + sizes
        first = guesses[np.arange(len(guesses)), self._is_possible.argmax(1)]
        agree = ((guesses == first[:, None]) | ~self._is_possible).all()
        return first.tolist() if agree and (sizes <= self._largest).all() else None

    @staticmethod
    def _offsets_in(lesson: Lesson, shapes: Shapes) -> np.ndarray:
        return np.array(lesson.numbers, np.int64).reshape(-1, 1) - _sizes_in(shapes)


class Plans:
    """The plans of one loop: one for each way that its steps have gone. Use it with torch's modes off."""

    def __init__(self) -> None:
        self.failure: Unfollowable | None = None
        self.reads_values = False
        self.steps = self._odd_steps = 0
        self._plans: dict[Hashable, dict[Program, _Plan]] = {}

    @property
    def is_ready(self) -> bool:
        return any(plan.steps >= _STEPS_TO_TRUST for plan in self._all)

    @property
    def routes(self) -> set[Hashable]:
        return {route for plan in self._all for route in plan.program.routes}

    @property
    def signature(self) -> frozenset[Hashable]:
        return frozenset(plan.signature for plan in self._all)

    def learn(self, lesson: Lesson, fields: dict[Path, Tensor], line: str | None) -> None:
        plans, shapes = self._plans.setdefault(_layout_of(fields), {}), shapes_of(fields)
        if lesson.program not in plans:
            plans[lesson.program] = _Plan(lesson, shapes)
        self.steps += 1
        self.reads_values |= lesson.reads_values
        if not plans[lesson.program].learn(lesson, shapes) or len(self._all) > _MOST_PLANS:
            self.give_up(Unfollowable(line))

    def note_odd_step(self, failure: Unfollowable) -> None:
        """Gives up at a step that cannot be followed, unless it is a rare one that does more than the others."""
        self._odd_steps += 1
        if failure.is_of_the_batch or self._odd_steps > max(self.steps, 1):
            self.give_up(failure)

    def give_up(self, failure: Unfollowable) -> None:
        self.failure = self.failure or failure
        self._plans.clear()

    def judge(self, fields: dict[Path, Tensor], is_last_chance: bool = False) -> list[Rejection] | None:
        """The checks that a batch fails by any plan, or None if no plan that can be trusted applies to it.

        Once the loop has ended, a plan needs only to have fitted most of the few steps that there were.
        """
        needed = min(_STEPS_TO_TRUST, self.steps // 2 + 1) if is_last_chance else _STEPS_TO_TRUST
        shapes, rejections, is_judged = shapes_of(fields), {}, False
        for plan in self._plans.get(_layout_of(fields), {}).values():
            if (found := plan.run(fields, shapes)) is not None:
                is_judged |= plan.steps >= needed
                rejections.update({(one.route, one.requirement, at): one for at, one in enumerate(found)})
        return list(rejections.values()) if is_judged else None

    @property
    def _all(self) -> list[_Plan]:
        return [plan for plans in self._plans.values() for plan in plans.values()]
