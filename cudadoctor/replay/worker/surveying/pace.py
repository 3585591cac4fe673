"""When a pass that reads all the data may cut epochs short, and when it has seen enough."""

from __future__ import annotations

import collections
import time

from ..current import PASS

_WHOLE_BATCHES, _WHOLE_SECONDS = 1_000, 10
_IDLE_BATCHES, _IDLE_SECONDS = 5_000, 60
_MOST_FOLDS = 10


class Pace:
    """Counts how long ago the code last showed something new."""

    def __init__(self) -> None:
        self._datasets: collections.Counter[str] = collections.Counter()
        self._last_fold_at: dict[str, float] = {}
        self.note_news()

    def note_news(self) -> None:
        self._batches_then = self._batches
        self._time_then = time.monotonic()

    def is_one_too_many(self, place: str) -> bool:
        """Counts a new dataset at a place. One that is made anew for each epoch would always be news."""
        self._datasets[place] += 1
        if self._datasets[place] <= _MOST_FOLDS:
            self._last_fold_at[place] = time.monotonic()
        return time.monotonic() - self._last_fold_at[place] > _IDLE_SECONDS

    @property
    def has_run_whole_for_long(self) -> bool:
        """Whether the job has run as it is for long enough to come to a validation every so many steps."""
        return self._has_idled(_WHOLE_BATCHES, _WHOLE_SECONDS)

    @property
    def has_seen_enough(self) -> bool:
        return self._has_idled(_IDLE_BATCHES, _IDLE_SECONDS)

    def _has_idled(self, batches: int, seconds: float) -> bool:
        return self._batches - self._batches_then > batches or time.monotonic() - self._time_then > seconds

    @property
    def _batches(self) -> int:
        return max(PASS.batches, PASS.steps)
