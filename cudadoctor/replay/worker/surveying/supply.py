"""The batches of one epoch: those that the loader gives, and then the rows that it leaves out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from ..loaders import Draw, Drawn, Epoch, Items, rows_in, tensors_of, texts_of, unwatched
from .splits import Rows, Split

STREAM_BOUND = 100_000
_LONGEST_DATASET = 200_000_000  # beyond this, a length only stands for "endless"


def length_of(epoch: Epoch) -> int | None:
    """The number of samples, if the dataset knows it."""
    try:
        length = len(epoch.dataset)
    except Exception:  # a stream may raise anything
        return None
    return length if length <= _LONGEST_DATASET else None


class Supply:
    """Draws batches, and knows which rows have been seen."""

    def __init__(self, epoch: Epoch, draw: Draw, split: Split, uses_gpu: bool) -> None:
        self.epoch, self._draw, self._split = epoch, draw, split
        self.uses_gpu = uses_gpu or not epoch.feed  # a stream cannot be asked twice
        self.seen = Rows(split.samples)
        self.is_at_its_bound = False
        self._has_rows = bool(epoch.feed) and split.samples is not None
        """Whether its samples are known by their indices, and not by their turn."""
        self._wanted = epoch.feed.chosen_rows() if epoch.feed and self._has_rows else None
        self._drawn = self._batch_size = self._unreadable = 0
        self._is_used_up = False
        self._newest_rows = np.arange(0)
        self._leftovers: Iterator[list[int]] | None = None

    @property
    def total(self) -> int | None:
        """How many samples there are to see."""
        if self._has_rows:
            return self._split.samples if self._wanted is None else len(self._wanted)
        return self._drawn if self._is_used_up else None

    @property
    def is_all_seen(self) -> bool:
        return self.total is not None and self.seen.count + self._unreadable >= self.total

    @property
    def has_only_a_few_left(self) -> bool:
        """Whether the loop's own steps would be enough for what it has left."""
        return self._has_rows and (self.total or 0) <= 2 * self.seen.count

    def rows_of(self, drawn: Drawn) -> np.ndarray:
        """For the loader's newest batch, or for one that was put together."""
        return np.array(drawn.indices, np.int64) if drawn.is_put_together else self._newest_rows

    def draw(self) -> Drawn:
        """The loader's own next batch."""
        try:
            drawn = self._draw()
        except StopIteration:
            self._note_the_end()
            raise
        self._has_rows = self._has_rows and (self._drawn > 0 or self._are_rows(drawn.indices))
        rows = np.array(drawn.indices if self._has_rows else self._turns_of(drawn), np.int64)
        self._drawn += len(rows)
        self._batch_size = max(self._batch_size, len(rows))
        self._newest_rows = rows
        if drawn.number == self.epoch.length and not self._has_rows:
            self._is_used_up = True
        return drawn

    def put_together(self, rows: list[int], number: int = 0) -> Drawn:
        assert self.epoch.feed
        self.epoch.is_altered = True
        self._batch_size = self._batch_size or len(rows)
        return Drawn(number, rows, self.epoch.feed.collated(self.epoch.feed.samples(rows)), is_put_together=True)

    def end_early(self) -> NoReturn:
        self.epoch.is_altered |= not self.epoch.is_finished and len(self.epoch.indices) != self.epoch.length
        self.epoch.is_finished = True
        raise StopIteration

    def rest(self, is_watched: bool, waiting: list[np.ndarray], may_raise: bool) -> Iterator[Drawn]:
        """Each batch that is left. `waiting` are the rows of batches that the code has yet to use.

        Unless `is_watched`, call it with torch's modes off. A sample that cannot be loaded raises its error if
        `may_raise`, and is otherwise counted.
        """
        while not self._is_used_up and not self._has_drawn_enough():
            try:
                with unwatched(uses_gpu=True) if self.uses_gpu and not is_watched else contextlib.nullcontext():
                    drawn = self.draw()
            except StopIteration:
                break
            except Exception:
                if may_raise and (is_watched or not self._has_rows):
                    raise
                if not self._has_rows:
                    self._split.unreadable += 1
                    return
                self.uses_gpu = True  # which may be all that it needs. Its rows come again below.
                self._drawn += self._batch_size
                continue
            yield drawn
        self._leftovers = self._leftovers or self._batches_of(self._lacking(waiting))
        for rows in self._leftovers:
            if leftover := self._leftover(rows, may_raise):
                yield leftover

    def _has_drawn_enough(self) -> bool:
        """A sampler may draw rows for ever, and so may a stream."""
        if self._has_rows:
            return self._drawn >= (self.total or 0)
        self.is_at_its_bound = self._split.samples is None and self._drawn >= STREAM_BOUND
        self._is_used_up = self.is_at_its_bound
        return self.is_at_its_bound

    def _note_the_end(self) -> None:
        self.epoch.is_finished = self._is_used_up = True
        if not self._has_rows:
            self._split.samples = max(self._split.samples or 0, self._drawn)

    def _lacking(self, waiting: list[np.ndarray]) -> np.ndarray:
        if not self._has_rows:
            return np.arange(0)
        rows = self.seen.lacking(np.arange(self.total or 0) if self._wanted is None else self._wanted)
        return np.setdiff1d(rows, np.concatenate(waiting)) if waiting else rows

    def _batches_of(self, rows: np.ndarray) -> Iterator[list[int]]:
        """Full batches of these rows, since the plans know that shape. The last is filled up with others."""
        size = max(self._batch_size, 1)
        for start in range(0, len(rows), size):
            own = rows[start : start + size].tolist()
            others = range(self.total or 0) if self._wanted is None else self._wanted
            yield [*own, *[int(row) for row in others[: 2 * size] if row not in own]][:size]

    def _leftover(self, rows: list[int], may_raise: bool) -> Drawn | None:
        with unwatched(uses_gpu=True):
            with contextlib.suppress(Exception):
                return self.put_together(rows)
            readable = [row for row in rows if self._can_be_loaded(row, may_raise)]
            self._unreadable += len(self.seen.lacking(np.setdiff1d(rows, readable).astype(np.int64)))
            self._split.unreadable = max(self._split.unreadable, self._unreadable)
            with contextlib.suppress(Exception):  # a collate function may need the loader's own grouping
                return self.put_together((readable * len(rows))[: len(rows)])
        return None

    def _can_be_loaded(self, row: int, may_raise: bool) -> bool:
        assert self.epoch.feed
        try:
            self.epoch.feed.samples([row])
        except Exception:
            if may_raise:
                raise
            return False
        return True

    def _are_rows(self, indices: list[object]) -> bool:
        return bool(indices) and all(type(one) is int and 0 <= one < (self._split.samples or 0) for one in indices)

    def _turns_of(self, drawn: Drawn) -> range:
        if drawn.indices or self.epoch.items is Items.BATCHES:
            size = len(drawn.indices) or 1
        else:
            size = rows_in(tensors_of(drawn.data), texts_of(drawn.data))
        return range(self._drawn, self._drawn + size)
