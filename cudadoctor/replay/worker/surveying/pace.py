"""When a pass that reads all the data may skip batches, and when it has seen enough."""

from __future__ import annotations

import collections
import time

from ..current import PASS

_REAL_BATCHES, _REAL_SECONDS = 1_000, 20
_IDLE_BATCHES, _IDLE_SECONDS = 5_000, 60
_MOST_FOLDS = 10


class Pace:
    """Counts how long ago the code last came to a new loader."""

    def __init__(self) -> None:
        self._news = 0
        self._news_from: collections.Counter[str] = collections.Counter()
        self._news_before: dict[str, int] = {}
        """By a loop's place, as its last epoch began."""
        self.restart()

    def restart(self) -> None:
        self._batches_then, self._time_then = self._batches, time.monotonic()
        self.note_reading()

    def note_reading(self) -> None:
        """Notes that samples are being checked for the first time."""
        self._busy_batches, self._busy_time = self._batches, time.monotonic()

    def begin_epoch(self, place: str, is_new: bool) -> bool:
        """Whether the epoch before it, with all that followed, has met no new loader."""
        is_news = is_new and self._news_from[place] < _MOST_FOLDS  # a dataset may be made anew for each epoch
        was_idle = not is_news and self._news_before.get(place) == self._news
        self._news_before[place] = self._news
        if is_news:
            self._news += 1
            self._news_from[place] += 1
            self.restart()
        return was_idle

    @property
    def has_run_enough(self) -> bool:
        """Whether the job has run long enough as it is to come to a validation every so many steps."""
        return self._batches - self._batches_then > _REAL_BATCHES or time.monotonic() - self._time_then > _REAL_SECONDS

    @property
    def has_idled_for_steps(self) -> bool:
        return self._batches - self._busy_batches > _IDLE_BATCHES

    @property
    def has_idled_for_time(self) -> bool:
        return time.monotonic() - self._busy_time > _IDLE_SECONDS

    @property
    def _batches(self) -> int:
        return max(PASS.batches, PASS.steps)
