"""When the next checkpoint inside a cell is due."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

SHARE = 0.01
"""Of the time that the cell has run."""
_MARGIN = 1.5  # the next one may be slower than expected


class Pace:
    """The timetable of one cell's checkpoints.

    A checkpoint is paid for in advance, so the share holds whenever the cell ends.
    """

    def __init__(self, least: float, clock: Callable[[], float] = time.monotonic) -> None:
        """`least` is the shortest time between two. With 0, cost does not matter."""
        self._least, self._clock = least, clock
        self._started = clock()
        self.spent, self.due = 0.0, self._started + least
        self._refused = 0.0  # the estimate, if this attempt could not afford it

    def can_afford(self, estimate: Callable[[], float]) -> bool:
        seconds = estimate() if self._least else 0
        self._refused = seconds if self._clock() < self._when_paid_for(seconds) else 0
        return not self._refused

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A context whose time counts as spent, whether or not a checkpoint comes of it."""
        started, self._refused = self._clock(), 0
        try:
            yield
        finally:
            ended = self._clock()
            self.spent += ended - started
            # One slow trial must not put the checkpoint off for hours, so a refusal is looked at again once the
            # cell has run twice as long. Doing so more often would itself use up the share.
            again = min(self._when_paid_for(self._refused), ended + (ended - self._started))
            self.due = max(ended + self._least, self._when_paid_for(ended - started), again)

    def _when_paid_for(self, seconds: float) -> float:
        return self._started + (self.spent + _MARGIN * seconds) / SHARE if self._least else self._started
