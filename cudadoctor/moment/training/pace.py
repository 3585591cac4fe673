"""When the next checkpoint inside a cell is due."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

SHARE = 0.01
"""Of the time that the cell has run, for all the checkpoints but the first."""
FIRST_SHARE = 0.5
"""The same, for the first. Until it is taken, a failure loses everything."""
_MARGIN = 1.5  # the next one may be slower than expected


class Pace:
    """The timetable of one cell's checkpoints.

    A checkpoint is paid for in advance, so the share holds whenever the cell ends.
    """

    def __init__(self, least: float, clock: Callable[[], float] = time.monotonic) -> None:
        """`least` is the shortest time between two. With 0, cost does not matter."""
        self.least = least
        self._clock = clock
        self._started = clock()
        self.spent = 0.0
        """On all attempts but the first checkpoint."""
        self.due = self._started + least
        self._has_had_first = False
        self._refused = 0.0  # the estimate, if this attempt could not afford it

    def can_afford(self, estimate: Callable[[], float]) -> bool:
        seconds = estimate() if self.least else 0
        self._refused = seconds if self._clock() < self._when_paid_for(seconds) else 0
        self._has_had_first |= not self._refused
        return not self._refused

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A context whose time counts as spent, whether or not a checkpoint comes of it."""
        started = self._clock()
        had_first = self._has_had_first
        self._refused = 0
        try:
            yield
        finally:
            ended = self._clock()
            if had_first == self._has_had_first:
                self.spent += ended - started
            # One slow trial must not put the checkpoint off for hours, so a refusal is looked at again once the
            # cell has run twice as long. Doing so more often would itself use up the share.
            again = min(self._when_paid_for(self._refused), ended + (ended - self._started))
            self.due = max(ended + self.least, self._when_paid_for(ended - started), again)

    def _when_paid_for(self, seconds: float) -> float:
        if not self.least:
            return self._started
        if not self._has_had_first:
            return self._started + max(seconds / FIRST_SHARE, self.spent / SHARE)
        return self._started + (self.spent + _MARGIN * seconds) / SHARE
