"""From the tape of one step to its program: only the ops on which a check depends."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .....rules import Requirement
from ...cuda import marks
from ...loaders import Batch, Path
from .programs import Check, Constant, Hole, Op, Program, Slot
from .tape import ALL_VALUES, TAPE, Call, Checked


class Unfollowable(Exception):
    """A checked value comes by a way that cannot be run again without the user's code."""

    def __init__(self, line: str | None, is_of_the_batch: bool = True) -> None:
        """Unless the value `is_of_the_batch`, it may be something else's, as a prompt for a sample text is."""
        self.line, self.is_of_the_batch = line, is_of_the_batch


class Lesson(NamedTuple):
    """What one step has shown."""

    program: Program
    numbers: list[int]
    """Those in its holes."""
    reads_values: bool
    """Whether Python has read the batch's whole numbers, and so may treat a bad one in its own way."""


class _Entry(NamedTuple):
    position: int
    turn: int
    """A check comes before the op that it is for."""
    what: Call | Checked
    serves_data: bool


class _Slice(NamedTuple):
    calls: set[int]
    roots: list[Tensor]
    """The tensors that it starts from."""


def lesson_of(batch: Batch, start: int, checks: Sequence[Checked]) -> Lesson:
    """The lesson of the step that began at a position of the tape. Call it with torch's modes off."""
    slicer = _Slicer(batch, TAPE.since(start))
    for_data, for_shapes = set[int](), set[int]()
    placed = []
    for checked in checks:
        at = max(checked.position - start, 0)
        calls, uses_data = slicer.behind_check(checked, at)
        (for_data if uses_data else for_shapes).update(calls)
        placed.append(_Entry(at, 0, checked, uses_data))
    sizes = {one for at in for_data | for_shapes for one in _numbers_in(slicer.calls[at].args) if one > 1}
    reads_values = False
    for at, call in slicer.questions():
        # A number that shows in no op has only gone into some count, and would differ for each batch.
        behind = slicer.behind_question(call, at) if type(call.result) is bool or call.result in sizes else None
        for_data.update([at, *behind] if behind is not None else ())
        reads_values |= behind is None

    writer = _Writer(
        batch, slicer.from_python, writes=any(slicer.calls[at].info.is_mutable for at in for_data | for_shapes)
    )
    in_order = placed + [_Entry(at, 1, slicer.calls[at], at in for_data) for at in for_data | for_shapes]
    for _, _, entry, serves_data in sorted(in_order, key=lambda one: one[:2]):
        writer.add(entry, serves_data)
    return Lesson(writer.program(), writer.numbers, reads_values)


def is_asked_about(batch: Batch, start: int, path: Path) -> bool:
    """Whether Python has looked at a field's values in this step, and so may pass over some batches."""
    slicer = _Slicer(batch, TAPE.since(start))
    roots = (root for at, call in slicer.questions() for root in slicer.slice(call.inputs, at).roots)
    return any(root is batch.fields[path] for root in roots)


class _Slicer:
    def __init__(self, batch: Batch, calls: list[Call]) -> None:
        self.calls, self._ticket = calls, batch.ticket
        self._fields = set(map(id, batch.fields.values()))
        self._made = [set(map(id, marks.tensors_in([call.result]))) - set(map(id, call.inputs)) for call in calls]
        self._written = [_homes(call.info.written(call.args, call.kwargs)) for call in calls]
        self.from_python = {id(call.args[0]) for call in calls if call.info.name == "lift_fresh"}

    def behind_check(self, checked: Checked, at: int) -> tuple[set[int], bool]:
        """The calls that a check depends on, and whether they start from the batch."""
        calls, roots = self.slice([checked.tensor], at)
        others = [root for root in roots if id(root) not in self._fields]
        uses_data = len(others) < len(roots)
        is_rewritten = _homes(others) & set().union(*(self._written[call] for call in calls))
        is_of_another_batch = any(marks.of(one).tickets for one in others)
        if (checked.is_of_a_batch and not uses_data) or is_of_another_batch or is_rewritten:
            raise Unfollowable(checked.line)
        # A table of offsets may be made in Python for each step, but so may the labels themselves.
        from_python = [one for one in others if id(one) in self.from_python]
        if from_python and (not uses_data or any(call.result is ALL_VALUES for call in self.calls[:at])):
            raise Unfollowable(checked.line, is_of_the_batch=uses_data)
        return calls, uses_data

    def questions(self) -> Iterable[tuple[int, Call]]:
        """The calls by which Python has asked about this batch's values."""
        for at, call in enumerate(self.calls):
            is_asked = call.info.gives_python_value and (type(call.result) in (bool, int) or call.result is ALL_VALUES)
            if is_asked and any(self._ticket in marks.of(one).tickets for one in call.inputs):
                yield at, call

    def behind_question(self, call: Call, at: int) -> set[int] | None:
        """The calls that an answer depends on, if it depends on this batch alone."""
        calls, roots = self.slice(call.inputs, at)
        is_known = (id(one) in self._fields or (id(one) in self.from_python and not one.dim()) for one in roots)
        return calls if all(is_known) else None

    def slice(self, tensors: list[Tensor], end: int) -> _Slice:
        calls, needed, homes = set(), {id(one): one for one in tensors}, _homes(tensors)
        for at in reversed(range(min(end, len(self.calls)))):
            if not (self._made[at].isdisjoint(needed) and self._written[at].isdisjoint(homes)):
                calls.add(at)
                for made in self._made[at]:
                    needed.pop(made, None)
                needed.update((id(one), one) for one in self.calls[at].inputs)
                homes |= _homes(self.calls[at].inputs)
        return _Slice(calls, list(needed.values()))


class _Writer:
    """Puts slots, constants and holes in the place of a step's own tensors and numbers."""

    def __init__(self, batch: Batch, from_python: set[int], writes: bool) -> None:
        self._from_python = from_python
        self._writes = writes
        self.numbers: list[int] = []
        self._fields: tuple[Path, ...] = tuple(batch.fields)
        self._slots = {id(field): Slot(at) for at, field in enumerate(batch.fields.values())}
        self._slot_numbers = itertools.count(len(batch.fields))
        self._steps: list[Op | Check] = []

    def add(self, entry: Call | Checked, serves_data: bool) -> None:
        if isinstance(entry, Checked):
            requirement = Requirement(*self._template(tuple(entry.requirement)))
            self._steps.append(Check(self._template(entry.tensor), requirement, serves_data, entry.route))
            return
        if _only_copies(entry) and not self._writes and id(entry.args[0]) in self._slots:
            self._slots[id(entry.result)] = self._slots[id(entry.args[0])]
            return
        args, kwargs = self._template(entry.args), self._template(tuple(entry.kwargs.items()))
        results = {id(one): Slot(next(self._slot_numbers)) for one in marks.tensors_in([entry.result])}
        self._slots |= results
        answer = entry.result if entry.info.gives_python_value else None
        self._steps.append(Op(entry.info, args, kwargs, tuple(results.values()), answer, serves_data))

    def program(self) -> Program:
        draws = any(step.info.is_random for step in self._steps if isinstance(step, Op))
        return Program(self._fields, tuple(self._steps), self._writes, draws)

    def _template(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._slots.get(id(value)) or _constant(value, id(value) in self._from_python)
        if type(value) is int:
            self.numbers.append(value)
            return Hole(len(self.numbers) - 1)
        return tuple(map(self._template, value)) if isinstance(value, (list, tuple)) else value


def _only_copies(call: Call) -> bool:
    """Whether it makes an equal tensor, as a move to the GPU does."""
    if call.info.name not in ("_to_copy", "clone"):
        return False
    return call.args[0].dtype is call.result.dtype and call.args[0].stride() == call.result.stride()


def _constant(tensor: Tensor, is_from_python: bool) -> Constant:
    if is_from_python or not tensor.dim():  # then it is the same only in its values
        return Constant((tensor.dtype, tensor.shape, *tensor.reshape(-1).tolist()), tensor.clone())
    return Constant((id(tensor), None if tensor.is_inference() else tensor._version), tensor)


def _homes(tensors: Iterable[Tensor]) -> set[int]:
    return {id(marks.home(one)) for one in tensors}


def _numbers_in(values: Iterable[Any]) -> Iterable[int]:
    for value in values:
        if type(value) is int:
            yield value
        elif type(value) in (list, tuple):
            yield from _numbers_in(value)
