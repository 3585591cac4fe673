"""Which batch each check belongs to. A loader may be some batches ahead of the step that is running."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..loaders import Batch, Epoch, Path, Ticket
from .learning import TAPE, Checked, is_asked_about

if TYPE_CHECKING:
    from .loops import Loop


class Step(Ticket):
    """One batch that a loop was given, and what became of it."""

    def __init__(self, loop: Loop, epoch: Epoch, rows: np.ndarray) -> None:
        super().__init__(loop)
        self.loop, self.epoch, self.rows = loop, epoch, rows
        self.turn = len(epoch.indices)
        self.thread = threading.get_ident()
        self.is_open = True
        self.batch: Batch | None = None
        """Only while it is being learned from."""
        self.start = TAPE.position
        self.checks: list[Checked] = []
        self.expected_faults: set[Hashable] = set()
        self.faults: set[Hashable] = set()
        self.is_recorded = False

    def may_pass_over(self, path: Path) -> bool:
        """Whether the code has been seen to look at a field's values, as it does to leave out a bad batch."""
        return self.batch is not None and is_asked_about(self.batch, self.start, path)

    def came_after(self, indices: Iterable[object]) -> bool:
        """Whether the code has got past any of these samples in this epoch."""
        return not set(itertools.chain.from_iterable(self.epoch.indices[: self.turn])).isdisjoint(indices)


class Checks:
    """Hands each check to its step.

    One whose tensor has no ticket, as positions have none, goes with the next that has one. If the loop asks for
    another batch first, it goes with the last.
    """

    def __init__(self) -> None:
        self.newest: Step | None = None
        self._last_checked: Step | None = None
        self._waiting: dict[object, Checked] = {}

    def add(self, checked: Checked, steps: Sequence[Step]) -> None:
        if not steps and self.newest:
            self._waiting[len(self._waiting) if TAPE.is_on else None] = checked
        for step in steps:
            self._hand_to(step, checked)
            self._last_checked = step

    @property
    def step_in_use(self) -> Step | None:
        """The step that is probably running. It may only keep rows from counting as checked, and never names one."""
        step = self._last_checked or self.newest
        return step if step and step.is_open else None

    def end_step(self, has_left_its_loop: bool) -> None:
        """Call it as the code asks for a batch. What has run after a loop's end is no part of its last step."""
        step = self._last_checked or self._next_in_line()
        if step and self._waiting and not (has_left_its_loop and step.is_checked and step.loop.has_closed_a_step):
            with torch._C.DisableTorchFunction():
                self._hand_to(step)
        self._waiting.clear()
        self._last_checked = None

    def _next_in_line(self) -> Step | None:
        """The oldest batch that has reached no check, since the newest may have been fetched ahead."""
        newest = self.newest
        if not newest or newest.epoch.is_finished:
            return newest
        return next((one for one in list(newest.loop.open_steps) if not one.is_checked), newest)

    def _hand_to(self, step: Step, *own: Checked) -> None:
        waiting, self._waiting = self._waiting, {}
        for checked in (*waiting.values(), *own):
            step.loop.note_check(step, checked)
