"""One place where the code goes through one dataset, in all of its epochs."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from ....own_errors import harmless
from ....remarks import Remark, Topic
from ...job import Shortcut
from ...readout import Underway
from ..census import Trace, recording
from ..cuda import marks
from ..following import RECORD, View
from ..loaders import Drawn, Path, epochs, tensors_of, unwatched
from .culprits import Culprits
from .doubts import Doubts
from .learning import TAPE, Checked, Plans, Rejection, Unfollowable, is_chosen_by_the_model, is_data, lesson_of
from .splits import Split
from .steps import Step
from .supply import STREAM_BOUND, Supply

_STEPS_IN_A_SHORT_EPOCH = 2
_FEWEST_OPEN_STEPS, _MOST_OPEN_STEPS, _MOST_OPEN_BYTES = 4, 256, 256 << 20


class Loop:
    """Chooses the batches that the code gets, learns from its steps, and reads the other batches itself."""

    def __init__(self, key: str, split: Split, culprits: Culprits, on_batch: Callable[[Loop], None]) -> None:
        """`key` is the same in every pass. `on_batch` is called after each batch that it has read itself."""
        self.key, self.split, self.culprits, self._on_batch = key, split, culprits, on_batch
        self.plans, self.doubts = Plans(), Doubts()
        self.detours: list[list[int]] = []
        """The indices of the batches that the code is to get first."""
        self.shortcut: Shortcut | None = None
        """While the pass is on its way to this batch, the loop gets only a few."""
        self.learns = self.is_fed = self.has_closed_a_step = self.trains = self.was_altered = False
        self.open_steps: collections.deque[Step] = collections.deque()
        self.supply: Supply
        self.failed_routes: set[Hashable] = set()
        self.began_at = self.drawn_at = time.monotonic()
        self._was_read = False
        self._confirmed: set[Hashable] = set()
        """The checks at which a real step has failed as the plans said."""
        self._devices: dict[Path, torch.device | None] = {}

    @property
    def is_read(self) -> bool:
        """Whether one epoch has shown all that there is to see."""
        if not self._was_read:
            is_by_column = self.plans.is_ready and self.plans.routes <= self.culprits.read_routes
            is_of_no_interest = self.supply.epoch.is_finished and not self.is_fed and not self.open_steps
            self._was_read = self.supply.is_all_seen or is_by_column or is_of_no_interest
        return self._was_read

    def count_as_read(self, is_read: bool) -> None:
        self._was_read = is_read

    def begin_epoch(self, supply: Supply) -> None:
        if hasattr(self, "supply"):
            self.close_steps(all_of_them=True)
            self._was_read = self.is_read
        self.supply = supply
        self.began_at = time.monotonic()

    def reads_as(self, other: Loop) -> bool:
        """Whether it makes the same checks on the same samples."""
        feeds = self.supply.epoch.feed, other.supply.epoch.feed
        is_fed_alike = all(feeds) and len({feed and feed.collate for feed in feeds}) == 1
        is_whole = self.supply.total == other.supply.total == self.split.samples
        return is_fed_alike and is_whole and self.plans.signature == other.plans.signature

    def remarks(self) -> list[Remark]:
        remarks = []
        if self.supply.is_at_its_bound:
            remarks.append(Topic.STREAM_CUT_OFF(dataset=self.split.name, count=STREAM_BOUND))
        if failure := self.plans.failure:
            remarks.append(Topic.NOT_FOLLOWED(dataset=self.split.name, line=failure.line, is_read=self.is_read))
        return remarks

    def underway(self) -> Underway:
        supply, seconds = self.supply, time.monotonic() - self.began_at
        return Underway(self.split.name, supply.seen.count, supply.total, len(self.split.bad), seconds)

    # The batches that the code gets.

    def next_step(self, may_skip: bool, has_faults: bool) -> tuple[Step, Any]:
        """The next step and its batch. With `has_faults`, the pass has found one and goes on."""
        # A batch that can be read again is recorded only then, as one from a worker must be.
        with RECORD.held(on=RECORD.is_on and not self.supply.epoch.feed), TAPE.paused():
            drawn, rows, rejections = self._choose(may_skip, has_faults)
        step = Step(self, self.supply.epoch, rows)
        batch = epochs.batch_of(step.epoch, drawn, int(rows[0]) if len(rows) else 0, step)
        with unwatched():
            self._put_on_their_devices(batch.fields)
        epochs.note(batch)
        is_doubtful = self.learns and rejections != [] and not self.is_read
        step.is_recorded = is_doubtful and (has_faults or bool(rejections) or not drawn.number)
        step.expected_faults = {one.route for one in rejections or ()}
        if is_doubtful and not self.plans.failure:
            step.batch = batch
        self.open_steps.append(step)
        return step, drawn.data

    def _choose(self, may_skip: bool, has_faults: bool) -> tuple[Drawn, np.ndarray, list[Rejection] | None]:
        supply = self.supply
        if self.detours:
            drawn = supply.put_together(self.detours.pop(0))
            return drawn, supply.rows_of(drawn), None
        if self.shortcut and (drawn_ahead := self._take_shortcut(self.shortcut)):
            return drawn_ahead, supply.rows_of(drawn_ahead), None
        if may_skip and self.is_read and len(supply.epoch.indices) >= _STEPS_IN_A_SHORT_EPOCH:
            supply.end_early()
        if not may_skip or self.is_read or not self.is_fed:
            drawn = supply.draw()
            with unwatched():
                return drawn, supply.rows_of(drawn), self._judge(drawn) if self.learns and not self.is_read else None
        waiting, is_ready = [step.rows for step in list(self.open_steps) if not step.is_checked], self.plans.is_ready
        with unwatched() if is_ready else contextlib.nullcontext():
            for drawn in supply.rest(is_watched=not is_ready, waiting=waiting, may_raise=not has_faults):
                rows, rejections = supply.rows_of(drawn), self._judge(drawn) if is_ready else None
                if not self._settle(drawn, rows, rejections):
                    return drawn, rows, rejections
                supply.epoch.is_altered = True
        supply.end_early()

    def _take_shortcut(self, shortcut: Shortcut) -> Drawn | None:
        epoch = self.supply.epoch
        if not epoch.indices and epoch.feed and self.split.samples == shortcut.samples:
            epoch.number = shortcut.epoch
            return self.supply.put_together(shortcut.indices, shortcut.number)
        if len(epoch.indices) >= _STEPS_IN_A_SHORT_EPOCH:
            epoch.was_whole_on_the_gpu = epoch.length in shortcut.passed
            self.supply.end_early()
        return None

    def _put_on_their_devices(self, fields: dict[Path, torch.Tensor]) -> None:
        """Marks a batch that was drawn unwatched as the first one was."""
        for path, field in fields.items():
            own = marks.of(field)
            if own.unknown is not None:
                self.plans.give_up(Unfollowable(None))
            if (gpu := self._devices.setdefault(path, own.gpu)) and not own.gpu:
                marks.put(field, own._replace(gpu=gpu))
            self.supply.uses_gpu |= bool(gpu)

    # The batches that it reads itself.

    def read_the_rest(self) -> None:
        """Reads what the code has left. A batch that needs a real step is left for another pass."""
        self.close_steps(all_of_them=True)
        if not self.is_fed or self.is_read or (self.plans.failure and not self.supply.has_only_a_few_left):
            return
        with unwatched():
            for drawn in self.supply.rest(is_watched=False, waiting=[], may_raise=False):
                rejections = self._judge(drawn, is_last_chance=True)
                if not self._settle(drawn, self.supply.rows_of(drawn), rejections):
                    self.doubts.add(drawn, rejections)

    def _judge(self, drawn: Drawn, is_last_chance: bool = False) -> list[Rejection] | None:
        rejections = self.plans.judge(tensors_of(drawn.data), is_last_chance)
        return rejections and [one for one in rejections if one.route not in self.culprits.read_routes]

    def _settle(self, drawn: Drawn, rows: np.ndarray, rejections: list[Rejection] | None) -> bool:
        """Counts a batch without a real step, if that is sound."""
        if rejections is None:
            return False
        if rejections and (self.plans.reads_values or not self._confirmed.issuperset(one.route for one in rejections)):
            return False
        self.supply.seen.add(rows)
        self.split.checked.add(rows)
        if rejections:
            self._blame(drawn, rows)
        self._on_batch(self)
        return True

    def _blame(self, drawn: Drawn, rows: np.ndarray) -> None:
        """Runs the plans again with the record on, which leads from each bad value to its sample."""
        with harmless():
            batch = epochs.batch_of(self.supply.epoch, drawn, int(rows[0]))
            with recording():
                rejections = self.plans.judge(batch.fields, is_last_chance=True) or []
            for one in (one for one in rejections if one.route not in self.culprits.read_routes):
                self.note_fault(one.route, Trace(View.of(one.tensor), one.tensor, one.requirement, [batch]), rows)

    def note_fault(self, route: Hashable, trace: Trace | None, rows: np.ndarray) -> None:
        if not (trace and self.culprits.add_batch(route, trace, lambda epoch: epoch is self.supply.epoch)):
            self.leave_unexplained(rows)

    def leave_unexplained(self, rows: np.ndarray) -> None:
        """Counts a batch whose bad value leads to no sample."""
        if self.split.bad.keys().isdisjoint(rows.tolist()):
            self.split.unnamed_batches += 1
            self.split.checked.discard(rows)

    # What the code does with them.

    def note_use(self, step: Step) -> None:
        """Counts a batch that has reached a check. The code has passed over any earlier ones that have not."""
        if not step.is_checked:
            self.is_fed = self.split.is_fed = True
            for one in list(self.open_steps) if step.is_open else [step]:
                if one.serial <= step.serial and not one.is_checked:
                    one.is_checked = True
                    self.split.checked.add(one.rows)
                    if one.epoch is self.supply.epoch:
                        self.supply.seen.add(one.rows)

    def note_failure(self, step: Step, route: Hashable) -> None:
        step.faults.add(route)
        self.failed_routes.add(route)
        self.note_use(step)

    def note_check(self, step: Step, checked: Checked) -> None:
        self.note_use(step)
        if not self.learns or self.plans.failure:
            return
        if is_chosen_by_the_model(checked.tensor) or step.thread != threading.get_ident():
            self.plans.give_up(Unfollowable(checked.line))
        elif step.batch and is_data(checked.tensor):
            step.checks.append(checked)
        elif not step.is_open and checked.is_of_a_batch and checked.route not in self.plans.routes:
            self.doubts.needs_every_batch |= self.was_altered or step.epoch.is_altered  # the code has kept its batches

    def close_steps(self, all_of_them: bool = False) -> None:
        """Learns from the steps that have ended. The others may be waiting for their turn."""
        steps = self.open_steps
        size = steps[0].batch.size if steps and steps[0].batch else 0
        most = min(max(_MOST_OPEN_BYTES // (size + 1), _FEWEST_OPEN_STEPS), _MOST_OPEN_STEPS)
        while steps and (all_of_them or steps[0].is_checked or len(steps) > most):
            step = steps.popleft()
            if step.batch and step.is_checked and not self.plans.failure:
                self._learn(step)
            elif step.batch and len(steps) >= most:
                self.plans.give_up(Unfollowable(None))
            self._confirmed = (self._confirmed - step.expected_faults) | step.faults
            self.has_closed_a_step |= step.is_checked
            step.is_open, step.batch, step.checks = False, None, []

    def _learn(self, step: Step) -> None:
        assert step.batch
        line = next((one.line for one in reversed(step.checks) if one.is_of_a_batch), None)
        with unwatched(), harmless():
            try:
                if TAPE.is_full:
                    raise Unfollowable(line)
                self.plans.learn(lesson_of(step.batch, step.start, step.checks), step.batch.fields, line)
            except Unfollowable as failure:
                self.plans.note_odd_step(failure)
