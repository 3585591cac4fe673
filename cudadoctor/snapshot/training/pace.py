"""When the next checkpoint inside a cell is due."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

SHARE = 0.01
"""Of the time that the cell has run."""
_MARGIN = 1.5  # the next one may be slower than expected


class Pace:
    """A checkpoint is paid for in advance, so the share holds whenever the cell ends."""

    def __init__(self, least: float, clock: Callable[[], float] = time.monotonic) -> None:
        """`least` is the shortest time between two. With 0, cost does not matter."""
        self._least, self._clock = least, clock
        self._started = clock()
        self._expected = self.spent = 0.0
        self.due = self._started + least

    def can_afford(self, estimate: Callable[[], float]) -> bool:
        if self._least:
            self._expected = max(self._expected, estimate())
        return self._clock() >= self._paid_for()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """All the time within counts, whether or not a checkpoint comes of it."""
        started = self._clock()
        try:
            yield
        finally:
            ended = self._clock()
            self.spent += ended - started
            self._expected = max(self._expected, ended - started)
            self.due = max(ended + self._least, self._paid_for())
            self._expected = 0.0

    def _paid_for(self) -> float:
        return self._started + (self.spent + _MARGIN * self._expected) / SHARE if self._least else self._started
