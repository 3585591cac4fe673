"""The census of an index that is derived, altered, or has a range that varies. The scan goes on past each fault."""

from __future__ import annotations

from ....own_errors import harmless
from ....report import Census
from ..loaders import epochs
from .counting import Counter, Reading, Terms
from .sources import Length, Trace
from .suspects import Suspects

_FETCHED_AHEAD = 2  # batches, which the model may not have seen yet


class Scanning:
    """A census that is taken while the scan goes on, to the end of the epoch in which the first fault came."""

    def __init__(self, suspects: Suspects, shown: set[object], terms: Terms) -> None:
        assert suspects.batch
        self._suspects, self._first, self._epoch = suspects, suspects.batch, suspects.batch.epoch
        self._limit = suspects.source.limit if isinstance(suspects.source, Length) else None
        census = Census(len(self._epoch.dataset), longest_allowed=self._limit)
        self.counter = Counter(census, suspects.row, shown, terms)
        self._newest = self._first.number
        self._has_lost_a_value = False
        self.note_fault(suspects.trace)

    def note_fault(self, trace: Trace) -> None:
        """Counts a further fault of the same op."""
        found, was_followed = [], False
        with harmless():
            if self._limit:
                for source in (one for one in trace.lengths() if one.batch.epoch is self._epoch):
                    found += self._suspects.too_long(source, trace)
                was_followed = True
            else:
                for field in (one for one in trace.fields if one.batch.epoch is self._epoch):
                    found += filter(None, self._suspects.in_field(field, trace))
                    self._newest = max(self._newest, field.batch.number)
                was_followed = bool(trace.fields)
        self._has_lost_a_value |= not was_followed and not self._epoch.is_finished
        self.counter.add(Reading(0, found, {}))

    def is_done_after_batch(self) -> bool:
        if epochs.is_over(self._epoch) or self.counter.is_out_of_time:
            return True
        used = max(len(self._epoch.indices) - _FETCHED_AHEAD, self._first.number)
        self.counter.census.checked = min(used * len(self._first.indices), self.counter.census.samples)
        self.counter.add(Reading(0, [], {}))
        return False

    def end(self, has_run_to_its_end: bool) -> None:
        is_through = self._epoch.is_finished and (has_run_to_its_end or epochs.is_over(self._epoch))
        indices, census = self._epoch.indices, self.counter.census
        used = indices if is_through else indices[: max(len(indices) - _FETCHED_AHEAD, self._newest)]
        census.checked = len({index for batch in used for index in batch})
        census.is_complete = is_through and not self._has_lost_a_value
        self.counter.send()
