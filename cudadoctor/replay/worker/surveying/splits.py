"""One dataset that the code goes through: which of its samples have been checked, and which are bad."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ....remarks import Remark, Topic
from ....report import MAX_ELEMENTS, BadSample
from ...readout import SplitReadout

_MOST_WAITING = 1000


class Rows:
    """A set of positions."""

    def __init__(self, room: int | None) -> None:
        self._has = np.zeros(room or 1024, bool)
        self._count = 0
        self._added: list[np.ndarray] = []
        """These are entered many at a time, which is quicker."""

    @property
    def count(self) -> int:
        self._enter()
        return self._count

    def add(self, rows: np.ndarray) -> None:
        self._added.append(rows)
        if len(self._added) > _MOST_WAITING:
            self._enter()

    def discard(self, rows: np.ndarray) -> None:
        self.add(rows)
        self._enter()
        self._count -= len(np.unique(rows))
        self._has[rows] = False

    def lacking(self, rows: np.ndarray) -> np.ndarray:
        self._enter()
        return rows[~self._has[rows]]

    def _enter(self) -> None:
        if self._added:
            rows, self._added = np.concatenate(self._added), []
            if (end := int(rows.max(initial=0)) + 1) > len(self._has):
                self._has = np.concatenate([self._has, np.zeros(end, bool)])
            self._count += len(set(rows[~self._has[rows]].tolist()))
            self._has[rows] = True


class Split:
    """A line of the report's coverage."""

    def __init__(self, name: str, samples: int | None, lists_all: bool, is_a_part: bool = False) -> None:
        """`samples` is None for a stream, until that has ended."""
        self.name, self.samples, self.is_a_part = name, samples, is_a_part
        self.checked = Rows(samples)
        self.checked_by_column = 0
        """How many a census has read, which does not say which."""
        self.number = 0
        """Which of the pass's datasets it is."""
        self.was_read = False
        """Whether its loops had all been read when they were let go."""
        self.is_fed = False
        """Whether it reaches a checked op."""
        self.unreadable = self.unnamed_batches = 0
        self.bad: dict[Any, BadSample] = {}
        self._room = None if lists_all else MAX_ELEMENTS
        self._news: dict[str, dict[str, Any] | None] = {}

    @property
    def count(self) -> int:
        """How many samples have been checked."""
        return max(self.checked.count, self.checked_by_column)

    def add_bad(self, index: Any, sample: BadSample) -> None:
        if earlier := self.bad.get(index):
            if set(sample.values) <= set(earlier.values):
                return  # it has only been read again
            values = list(dict.fromkeys([*earlier.values, *sample.values]))
            sample = dataclasses.replace(earlier, values=values, count=earlier.count + sample.count)
        self.bad[index] = sample
        if self._room is None or len(self.bad) <= self._room:
            self._news[repr(index)] = vars(sample)

    def withdraw(self, index: Any) -> None:
        self.bad.pop(index, None)
        self._news[repr(index)] = None

    def readout(self, is_read: bool, remarks: list[Remark]) -> SplitReadout:
        """Its state, with only the rows that are new."""
        if self.unreadable:
            remarks.append(Topic.SAMPLES_UNREADABLE(dataset=self.name, count=self.unreadable))
        if self.unnamed_batches:
            remarks.append(Topic.BATCHES_UNEXPLAINED(dataset=self.name, count=self.unnamed_batches))
        rows, self._news = self._news, {}
        is_read = is_read and not self.unreadable
        return SplitReadout(self.name, self.samples, self.count, len(self.bad), is_read, self.is_a_part, remarks, rows)
