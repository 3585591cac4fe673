"""The survey of one pass. It stands between each loader and the code, and tells the caller what has been read."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, cast

from ....own_errors import harmless
from ...job import Job, Reads
from ...readout import Readout
from ..current import PASS
from ..loaders import Draw, Epoch, Ticket
from .aftermath import Aftermath
from .culprits import Breach
from .directory import Directory, place_of
from .learning import TAPE, Checked
from .loops import Loop
from .pace import Pace
from .steps import Checks, Step
from .supply import Supply

_UPDATE_SECONDS = 0.5


class _OutOfTime(Exception):
    """The census has used up its seconds."""


class Survey:
    """Without `--all` or `--data-only` it only counts, until a fault starts the census of that one loop."""

    def begin(self, job: Job, hold_record: Callable[[bool], None], complete: Callable[[], NoReturn]) -> None:
        """`complete` ends a pass that has found nothing."""
        self._job, self._hold_record, self._complete = job, hold_record, complete
        self._reads_all = job.reads != Reads.ONE
        self._directory = Directory(job.census_seconds is None, self._after_reading, self._tell_now_and_then)
        self._checks, self._pace, self._readout = Checks(), Pace(), Readout()
        self._loop_of: weakref.WeakKeyDictionary[Epoch, Loop] = weakref.WeakKeyDictionary()
        self.aftermath = Aftermath(self._directory, self._checks)
        self._told_at = time.monotonic()
        self._steps_seen, self._process = 0, os.getpid()
        self._is_finishing = False
        self.is_past_a_fault = job.knows_a_fault
        PASS.before_a_result, PASS.at_end = self._tell_with_the_unread, self._finish

    @property
    def has_skipped_batches(self) -> bool:
        return self._readout.skipped_batches

    # What the code does.

    def next_batch(self, epoch: Epoch, draw: Draw) -> Any:
        """The data of the batch that the code gets next."""
        if os.getpid() != self._process:  # a dataset may have a loader of its own, in a loader's worker
            return draw().data
        self._end_step(has_left_its_loop=epoch not in self._loop_of)
        loop = self._loop_of.get(epoch) or self._begin_epoch(epoch, draw)
        if loop.supply.epoch is not epoch:  # the code has two iterators over it
            loop.begin_epoch(Supply(epoch, draw, loop.split, loop.supply.uses_gpu))
        loop.close_steps()
        self._skip_if_read_before(loop)
        loop.shortcut = None if self.is_past_a_fault else self._job.shortcut
        try:
            if not loop.is_read:
                self._after_reading(loop)
            elif loop is self.aftermath.failing and not self._reads_all:
                self._stop()
            step, data = loop.next_step(self._may_skip(loop), self.is_past_a_fault)
            self._checks.newest = step
        except _OutOfTime:
            self._stop()
        finally:
            loop.was_altered |= epoch.is_altered
            self._readout.skipped_batches |= epoch.is_altered
            self._switch()
        return data

    def note_check(self, checked: Checked, tickets: tuple[Ticket, ...]) -> None:
        self._checks.add(checked, cast(tuple[Step, ...], tickets))
        if self._directory.loops and self._may_stop and self._pace.has_idled_for_steps:
            self._stop()  # the code may go through batches that it has kept

    def note_error(self, error: BaseException) -> None:
        """Ends the pass, unless this error may be its finding. A loop that was cut short can cause one."""
        cut = [loop for loop in self._directory.all_loops if loop.was_altered and loop.supply.epoch.is_finished]
        if not isinstance(error, (StopIteration, SystemExit)):
            suspects = [loop for loop in cut if not loop.trains] or cut
            self._readout.whole_loops += [place_of(loop.supply.epoch) for loop in suspects]
        if cut or self.is_past_a_fault:
            self._stop()

    def go_on(self, can_go_on: bool) -> None:
        """Returns only if the code must go on past its fault."""
        if not (can_go_on and (self._reads_all or self.aftermath.failing)):
            self._readout.was_cut_off = not can_go_on
            PASS.end()
        self.is_past_a_fault = True
        self._pace.restart()
        PASS.go_on()
        self._switch()

    def note_fault(self, breach: Breach) -> None:
        """Counts a fault that comes after the first."""
        self.aftermath.note_fault(breach)
        self._switch()

    # The course of the pass.

    def _begin_epoch(self, epoch: Epoch, draw: Draw) -> Loop:
        for other in self._directory.all_loops:
            if other.supply.epoch.is_finished:
                other.close_steps(all_of_them=True)
        loop, is_new = self._directory.loop_of(epoch)
        was_idle = self._pace.begin_epoch(place_of(epoch), is_new)
        if is_new:
            loop.learns = self._reads_all
            loop.detours = list(self._job.detours.get(loop.key, ()))
        elif loop is self.aftermath.failing and not self._reads_all:
            self._stop()
        last_began = loop.began_at
        loop.begin_epoch(Supply(epoch, draw, loop.split, not is_new and loop.supply.uses_gpu))
        self._loop_of[epoch] = loop
        for gone in self._directory.let_go(self._finish_loop):
            self._loop_of.pop(gone.supply.epoch, None)
        others = (one for one in self._directory.all_loops if one is not loop and one.drawn_at > last_began)
        is_done = was_idle and (self._job.reads != Reads.ALL or self._pace.has_idled_for_time)
        if (
            self._may_stop
            and is_done
            and all(one.is_read or one.shortcut or one.supply.epoch.is_finished for one in others)
        ):
            self._stop()
        return loop

    def _end_step(self, has_left_its_loop: bool) -> None:
        self._checks.end_step(has_left_its_loop)
        if self._checks.newest and PASS.steps > self._steps_seen:
            self._checks.newest.loop.trains = True
        self._steps_seen = PASS.steps

    def _skip_if_read_before(self, loop: Loop) -> None:
        """Spares a second reading of a dataset for which another loop has made the very same checks."""
        if loop.plans.is_ready and not loop.is_read:
            twins = (one for one in self._directory.all_loops if one.split is loop.split and one is not loop)
            loop.count_as_read(any(one.is_read and one.reads_as(loop) for one in twins))

    @property
    def _may_stop(self) -> bool:
        """Whether nothing but the survey needs the code to go on."""
        job = self._job
        return self.is_past_a_fault or job.is_rereading or job.reads == Reads.DATA_ONLY or job.shortcut is not None

    def _may_skip(self, loop: Loop) -> bool:
        if not (self._may_stop and loop.learns) or place_of(loop.supply.epoch) in self._job.whole_loops:
            return False
        return self._job.reads != Reads.ALL or loop.key in self._job.detours or self._pace.has_run_enough

    def _after_reading(self, loop: Loop) -> None:
        self._pace.note_reading()
        loop.drawn_at = now = time.monotonic()
        if now - self._told_at > _UPDATE_SECONDS:
            self._tell(loop if loop.learns and (self._may_stop or self._is_finishing) else None)
        if self.aftermath.deadline and now > self.aftermath.deadline and (self.is_past_a_fault or self._is_finishing):
            raise _OutOfTime

    def _switch(self) -> None:
        """Has the tape and the record on while a step needs them."""
        if self._reads_all or self.is_past_a_fault:
            steps = [step for loop in self._directory.all_loops for step in list(loop.open_steps)]
            TAPE.keep_from(min((step.start for step in steps if step.batch), default=None))
            self._hold_record(any(step.is_recorded for step in steps) or self.aftermath.has_loose_batches)

    def _stop(self) -> NoReturn:
        self._readout.stopped_early = True
        if PASS.has_told:
            PASS.end()
        self._complete()

    # What the caller hears.

    def _finish(self) -> None:
        """Reads what the code has left unread. The pass ends after it."""
        self._is_finishing = True
        self._readout.stopped_early |= not PASS.ran_to_its_end
        self._checks.end_step(has_left_its_loop=True)
        self._readout.unread = self._directory.unread()
        for loop in self._directory.all_loops:
            self._finish_loop(loop)
        self._readout.is_final = True
        self._tell()

    def _finish_loop(self, loop: Loop) -> None:
        if loop.learns:
            with contextlib.suppress(_OutOfTime), harmless(), TAPE.paused():
                loop.read_the_rest()
        if loop.doubts.count and not loop.is_read:
            self._readout.detours[loop.key] = loop.doubts.detours
        if loop.doubts.needs_every_batch:
            loop.count_as_read(False)
            self._readout.whole_loops.append(place_of(loop.supply.epoch))

    def _tell_with_the_unread(self) -> None:
        if PASS.ran_to_its_end:
            self._checks.end_step(has_left_its_loop=True)
        self._readout.unread = self._directory.unread()
        self._tell()

    def _tell_now_and_then(self) -> None:
        if time.monotonic() - self._told_at > _UPDATE_SECONDS:
            self._tell()

    def _tell(self, reading: Loop | None = None) -> None:
        """Sends the coverage, with the bad samples that are new."""
        self._told_at = time.monotonic()
        splits = {}
        for split in (one for one in self._directory.splits if one.is_fed):
            loops = [loop for loop in self._directory.all_loops if loop.split is split and loop.is_fed]
            remarks = [remark for loop in loops for remark in loop.remarks()]
            is_read = all(loop.is_read for loop in loops) if loops else split.was_read or split.count == split.samples
            splits[split.name] = split.readout(is_read, remarks)
        self.aftermath.send_census()
        self._readout.failing = self.aftermath.dataset
        underway = reading.underway() if reading else None
        PASS.send("readout", readout=dataclasses.replace(self._readout, splits=splits, underway=underway).to_dict())


SURVEY = Survey()
