"""The faults of one pass: the first, which starts the census, and those that the code then goes on past."""

from __future__ import annotations

import time
from typing import Any, cast

from ...job import Reads
from ..census import Counter, Rows, Suspects, Terms, Trace
from ..current import PASS
from ..following import RECORD
from ..loaders import RECENT, Batch
from .culprits import Breach, Culprits, suspects_of
from .directory import Directory
from .labels import Place
from .loops import Loop
from .steps import Checks, Step

_MOST_LOOSE_FAULTS = 200


class Aftermath:
    """Hands each fault to the loop or the variable that it came from."""

    def __init__(self, directory: Directory, checks: Checks) -> None:
        self._directory, self._checks = directory, checks
        self.dataset: str | None = None
        """The one in which the first fault's value was."""
        self.failing: Loop | None = None
        """Its loop, if the census must follow that."""
        self.deadline: float | None = None
        self.has_loose_batches = False
        """Whether the record must stay on, for batches that no loader gives."""
        self._loose_faults = 0

    def send_census(self) -> None:
        if loop := self.failing:
            loop.culprits.send_census(loop.split.count if loop.is_read else loop.supply.seen.count, loop.is_read)

    def place_of_first(self, suspects: Suspects) -> Place | None:
        """Where the sample behind a finding's own value is."""
        first, culprits = suspects.owners.get(0), self._culprits_of(suspects)
        return culprits.place_of(first.index, suspects) if first and culprits else None

    def take_census(self, breach: Breach, suspects: Suspects | None, shown: set[Any]) -> Counter | None:
        """Begins with the first fault. It gives the census, if that could be taken at once."""
        terms = Terms(PASS.job.census_seconds, lambda census: PASS.send("census", census=census and vars(census)))
        self.deadline = None if terms.seconds is None else time.monotonic() + terms.seconds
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
        culprits.suspects, self.dataset = suspects, culprits.split.name
        culprits.add(list(suspects.found.values()))
        if counter := culprits.read_column(breach, suspects, shown, terms):
            return counter
        terms.send(None)
        if step:
            self.failing, step.loop.learns = step.loop, True
            culprits.begin_census(breach.route, shown, terms)
        return None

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
            if is_the_first and trace and _reads_all() and not loop.is_read:
                self._read_column(breach, suspects_of(trace, self._directory.program))

    def _step_behind(self, breach: Breach, trace: Trace | None) -> Step | None:
        if breach.tickets:
            return cast(Step, breach.tickets[0])
        batches = [*(one.batch for one in trace.fields), *(one.batch for one in trace.lengths())] if trace else []
        return _step_of(batches[0]) if batches else self._checks.step_in_use

    def _note_loose_fault(self, breach: Breach, trace: Trace | None) -> None:
        """Counts a fault in a batch that the code has sliced itself. The record stays on for more of those."""
        self._loose_faults += 1
        if _reads_all() and trace and self._loose_faults <= _MOST_LOOSE_FAULTS:
            suspects = suspects_of(trace, self._directory.program)
            if (culprits := self._culprits_of(suspects)) and breach.route not in culprits.read_routes:
                culprits.suspects = suspects
                culprits.add(list(suspects.found.values()))
                self._read_column(breach, suspects)
        self.has_loose_batches = _reads_all() and self._loose_faults <= _MOST_LOOSE_FAULTS

    def _read_column(self, breach: Breach, suspects: Suspects) -> None:
        if suspects.found and (culprits := self._culprits_of(suspects)):
            culprits.read_column(breach, suspects, set(), Terms(None, lambda census: None))

    def _culprits_of(self, suspects: Suspects) -> Culprits | None:
        if isinstance(source := suspects.source, Rows):
            self.has_loose_batches = _reads_all()
            return self._directory.of_variable(source.name, len(source.holder))
        step = _step_of(suspects.batch)
        return step.loop.culprits if step else None


def _reads_all() -> bool:
    return PASS.job.reads != Reads.ONE


def _step_of(batch: Batch | None) -> Step | None:
    return cast(Step, batch.ticket) if batch else None
