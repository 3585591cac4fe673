"""The survey of one pass. It stands between each loader and the code, and tells the caller what has been read."""

from __future__ import annotations

import contextlib
import dataclasses
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, cast

from ....own_errors import harmless
from ...job import Job, Reads
from ...readout import Readout
from ..census import Counter, Rows, Suspects, Terms, Trace
from ..current import PASS
from ..following import RECORD
from ..loaders import RECENT, Batch, Draw, Epoch, Ticket
from .culprits import Breach, Culprits, suspects_of
from .directory import Directory, place_of
from .labels import Place
from .loops import Loop
from .pace import Pace
from .steps import Checks, Step
from .supply import Supply
from .tape import TAPE, Checked

_UPDATE_SECONDS = 0.5
_MOST_LOOSE_FAULTS = 200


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
        self._failing: Loop | None = None
        self._deadline: float | None = None
        self._told_at = time.monotonic()
        self._steps_seen = self._loose_faults = 0
        self._has_loose_batches = self._is_finishing = False
        self.is_past_a_fault = job.knows_a_fault
        PASS.before_a_result, PASS.at_end = self._tell_with_the_unread, self._finish

    @property
    def has_skipped_batches(self) -> bool:
        return self._readout.skipped_batches

    # What the code does.

    def next_batch(self, epoch: Epoch, draw: Draw) -> Any:
        """The data of the batch that the code gets next."""
        self._end_step(has_left_its_loop=epoch not in self._loop_of)
        loop = self._loop_of.get(epoch) or self._begin_epoch(epoch, draw)
        if loop.supply.epoch is not epoch:  # the code has two iterators over it
            loop.begin_epoch(Supply(epoch, draw, loop.split, loop.supply.uses_gpu))
        loop.close_steps()
        self._skip_if_read_before(loop)
        try:
            if not loop.is_read:
                self._after_reading(loop)
            elif loop is self._failing and not self._reads_all:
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
        cut = [loop for loop in self._directory.loops.values() if loop.was_altered and loop.supply.epoch.is_finished]
        if not isinstance(error, (StopIteration, SystemExit)):
            suspects = [loop for loop in cut if not loop.trains] or cut
            self._readout.whole_loops += [place_of(loop.supply.epoch) for loop in suspects]
        if cut or self.is_past_a_fault:
            self._stop()

    # Faults.

    def place_of_first(self, suspects: Suspects) -> Place | None:
        """Where the sample behind a finding's own value is."""
        first, culprits = suspects.owners.get(0), self._culprits_of(suspects)
        return culprits.place_of(first.index, suspects) if first and culprits else None

    def take_census(self, breach: Breach, suspects: Suspects | None, shown: set[Any]) -> Counter | None:
        """Begins with the first fault. It gives the census, if that could be taken at once."""
        terms = Terms(self._job.census_seconds, lambda census: PASS.send("census", census=census and vars(census)))
        self._deadline = None if terms.seconds is None else time.monotonic() + terms.seconds
        culprits = self._culprits_of(suspects) if suspects and suspects.found else None
        step = _step_of(suspects.batch) if suspects else None
        if not (step or culprits):
            step = self._step_behind(breach, None)
        if step:
            step.loop.note_failure(step, breach.route)
            step.loop.count_as_read(False)  # the data may have changed since an earlier epoch
        if not (suspects and culprits):
            if step:
                step.loop.leave_unexplained(step.rows)
            return None
        culprits.suspects, self._readout.failing = suspects, culprits.split.name
        culprits.add(list(suspects.found.values()))
        if counter := culprits.read_column(breach, suspects, shown, terms):
            return counter
        terms.send(None)
        if step:
            self._failing, step.loop.learns = step.loop, True
            culprits.begin_census(breach.route, shown, terms)
        return None

    def go_on(self, can_go_on: bool) -> None:
        """Returns only if the code must go on past its fault."""
        if not (can_go_on and (self._reads_all or self._failing)):
            self._readout.was_cut_off = not can_go_on
            PASS.end()
        self.is_past_a_fault = True
        self._pace.restart()
        PASS.go_on()
        self._switch()

    def note_fault(self, breach: Breach) -> None:
        """Counts a fault that comes after the first."""
        view = breach.view if RECORD.is_on else None
        trace = Trace(view, breach.values, breach.requirement, list(RECENT)) if view else None
        if not (step := self._step_behind(breach, trace)):
            self._note_loose_fault(breach, trace)
            return
        loop, is_the_first = step.loop, breach.route not in step.loop.failed_routes
        loop.note_failure(step, breach.route)
        if loop.learns and breach.route not in loop.culprits.read_routes and (step.is_recorded or is_the_first):
            loop.note_fault(breach.route, trace, step.rows)
            if is_the_first and trace and self._reads_all and not loop.is_read:
                self._read_column(breach, suspects_of(trace, self._directory.program))

    def _step_behind(self, breach: Breach, trace: Trace | None) -> Step | None:
        if breach.tickets:
            return cast(Step, breach.tickets[0])
        batches = [*(one.batch for one in trace.fields), *(one.batch for one in trace.lengths())] if trace else []
        return _step_of(batches[0]) if batches else self._checks.step_in_use

    def _note_loose_fault(self, breach: Breach, trace: Trace | None) -> None:
        """Counts a fault in a batch that the code has sliced itself. The record stays on for more of those."""
        self._loose_faults += 1
        if self._reads_all and trace and self._loose_faults <= _MOST_LOOSE_FAULTS:
            suspects = suspects_of(trace, self._directory.program)
            if (culprits := self._culprits_of(suspects)) and breach.route not in culprits.read_routes:
                culprits.suspects = suspects
                culprits.add(list(suspects.found.values()))
                self._read_column(breach, suspects)
        self._has_loose_batches = self._loose_faults <= _MOST_LOOSE_FAULTS
        self._switch()

    def _read_column(self, breach: Breach, suspects: Suspects) -> None:
        if suspects.found and (culprits := self._culprits_of(suspects)):
            culprits.read_column(breach, suspects, set(), Terms(None, lambda census: None))

    def _culprits_of(self, suspects: Suspects) -> Culprits | None:
        if isinstance(source := suspects.source, Rows):
            self._has_loose_batches = True
            return self._directory.of_variable(source.name, len(source.holder))
        step = _step_of(suspects.batch)
        return step.loop.culprits if step else None

    # The course of the pass.

    def _begin_epoch(self, epoch: Epoch, draw: Draw) -> Loop:
        for other in self._directory.loops.values():
            if other.supply.epoch.is_finished:
                other.close_steps(all_of_them=True)
        loop, is_new = self._directory.loop_of(epoch)
        was_idle = self._pace.begin_epoch(place_of(epoch), is_new)
        if is_new:
            loop.learns = self._reads_all
            loop.detours = list(self._job.detours.get(loop.key, ()))
        elif loop is self._failing and not self._reads_all:
            self._stop()
        last_began = loop.began_at
        loop.begin_epoch(Supply(epoch, draw, loop.split, not is_new and loop.supply.uses_gpu))
        self._loop_of[epoch] = loop
        self._directory.let_go(self._finish_loop)
        others = (one for one in self._directory.loops.values() if one is not loop and one.drawn_at > last_began)
        is_done = was_idle and (self._job.reads == Reads.DATA_ONLY or self._pace.has_idled_for_time)
        if self._may_stop and is_done and all(one.is_read or one.supply.epoch.is_finished for one in others):
            self._stop()
        return loop

    def _end_step(self, has_left_its_loop: bool) -> None:
        self._checks.end_step(has_left_its_loop)
        if self._checks.newest and PASS.steps > self._steps_seen:
            self._checks.newest.loop.trains = True
        self._steps_seen = PASS.steps

    def _skip_if_read_before(self, loop: Loop) -> None:
        """Spares a second reading of a dataset for which another loop has made the very same checks."""
        if loop.plans.steps <= 4 and loop.plans.is_ready and not loop.is_read:
            twins = (one for one in self._directory.loops.values() if one.split is loop.split and one is not loop)
            loop.count_as_read(any(one.is_read and one.reads_as(loop) for one in twins))

    @property
    def _may_stop(self) -> bool:
        """Whether nothing but the survey needs the code to go on."""
        return self.is_past_a_fault or self._job.is_rereading or self._job.reads == Reads.DATA_ONLY

    def _may_skip(self, loop: Loop) -> bool:
        if not (self._may_stop and loop.learns) or place_of(loop.supply.epoch) in self._job.whole_loops:
            return False
        return self._job.reads != Reads.ALL or loop.key in self._job.detours or self._pace.has_run_enough

    def _after_reading(self, loop: Loop) -> None:
        self._pace.note_reading()
        loop.drawn_at = now = time.monotonic()
        if now - self._told_at > _UPDATE_SECONDS:
            self._tell(loop if loop.learns and (self._may_stop or self._is_finishing) else None)
        if self._deadline and now > self._deadline and (self.is_past_a_fault or self._is_finishing):
            raise _OutOfTime

    def _switch(self) -> None:
        """Has the tape and the record on while a step needs them."""
        if self._reads_all or self.is_past_a_fault:
            steps = [step for loop in self._directory.loops.values() for step in loop.open_steps]
            TAPE.keep_from(min((step.start for step in steps if step.batch), default=None))
            self._hold_record(any(step.is_recorded for step in steps) or (self._has_loose_batches and self._reads_all))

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
        for loop in list(self._directory.loops.values()):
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
            loops = [loop for loop in self._directory.loops.values() if loop.split is split and loop.is_fed]
            remarks = [remark for loop in loops for remark in loop.remarks()]
            is_read = all(loop.is_read for loop in loops) if loops else split.was_read or split.count == split.samples
            splits[split.name] = split.readout(is_read, remarks)
        if self._failing:
            failing = self._failing
            failing.culprits.send_census(
                failing.split.count if failing.is_read else failing.supply.seen.count, failing.is_read
            )
        underway = reading.underway() if reading else None
        PASS.send("readout", readout=dataclasses.replace(self._readout, splits=splits, underway=underway).to_dict())


def _step_of(batch: Batch | None) -> Step | None:
    return cast(Step, batch.ticket) if batch else None


SURVEY = Survey()
