"""The census of an index that is derived, altered, or has a range that varies. The scan goes on past each fault."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from ....own_errors import harmless
from ....report import Census
from ....rules import Requirement
from ..current import PASS
from . import batches, sources
from .attribution import Attribution
from .counting import Counter
from .readers import Reading
from .sources import Field, Length

_FETCHED_AHEAD = 2  # batches, which the model may not have seen yet


class Onward:
    """A census that is taken while the scan goes on, to the end of the epoch in which the first fault came."""

    def __init__(self, fault: Attribution) -> None:
        self._fault, self._epoch = fault, fault.batch.epoch
        self._limit = fault.source.limit if isinstance(fault.source, Length) else None
        census = Census(len(self._epoch.dataset), longest_allowed=self._limit)
        self._counter, self._done = Counter(census, fault.row, fault.shown), set[int]()
        self.note_fault(fault.values, fault.requirement)
        PASS.go_on(self._after_batch, at_end=self._end)

    def note_fault(self, values: Tensor, requirement: Requirement) -> None:
        """Counts a further fault of the same op."""
        with harmless():
            found: Iterable[Field | Length | None]
            found = (
                sources.lengths_behind(values, requirement)
                if self._limit
                else [sources.field_behind(values, requirement)]
            )
            for source in found:
                if source and source.batch.epoch is self._epoch and source.batch.number not in self._done:
                    self._done.add(source.batch.number)
                    self._counter.add(Reading(0, self._fault.bad_samples(source, requirement), {}))

    def _after_batch(self) -> None:
        if batches.is_over(self._epoch) or self._counter.is_out_of_time:
            PASS.end()
        used = max(len(self._epoch.indices) - _FETCHED_AHEAD, self._fault.batch.number)
        self._counter.census.checked = min(used * len(self._fault.batch.indices), self._counter.census.samples)
        self._counter.add(Reading(0, [], {}))

    def _end(self) -> None:
        is_complete = self._epoch.is_finished and (PASS.ran_to_its_end or batches.is_over(self._epoch))
        indices, census = self._epoch.indices, self._counter.census
        used = indices if is_complete else indices[: max(len(indices) - _FETCHED_AHEAD, *self._done, 0)]
        census.is_complete, census.checked = is_complete, len({index for batch in used for index in batch})
        self._counter.send()
