"""The census that reads one field for a whole dataset, without the model, in the fastest way that gives its values."""

from __future__ import annotations

import collections
import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from ....report import Census, Number, plain_number
from ..cuda.marks import is_real
from ..loaders import Sample, leaf_at, numbers_of
from .counting import Bad, Counter, Reading, Terms
from .datasets import Column, adapter_for, column_of_array, parts_of
from .sources import Field, Rows
from .suspects import Suspects
from .verifying import Checker, flattened, held_by, holds_it_again

_VALUES_AT_ONCE, _CHUNK_SECONDS = 1 << 22, 0.005
_STEADY_AFTER = 8  # bad samples in a row that were bad again


class RangeVaries(Exception):
    """The op's range is a size of the batch, so it cannot be applied to another batch."""


def by_reading(suspects: Suspects, shown: set[Any], terms: Terms) -> Counter | None:
    """Takes the census of a field that the code only moves. For any other it gives None."""
    source, requirement, columns = suspects.source, suspects.trace.requirement, suspects.columns
    if columns is None or not isinstance(source, (Field, Rows)):
        return None
    shape = source.tensor.shape if isinstance(source, Field) else source.holder.shape
    checker = Checker.of(requirement, columns, math.prod(shape[1:]))
    if isinstance(source, Rows):
        total, rows = shape[0], np.arange(shape[0])
        readings = _read_column(column_of_array(source.array, checker), rows, rows, checker)
    else:
        total = len(source.feed.dataset)
        readings = _read_field(_Reader(source, checker, requirement.high + 1, suspects.about), source, checker)
    counter = Counter(Census(total), suspects.row, shown, terms)
    gc.freeze()  # looking through the notebook's objects again and again would cost more than the reading
    try:
        with suspects.reading():
            for reading in readings:
                counter.add(reading)
                if counter.is_out_of_time:
                    break
    except RangeVaries:
        return None
    counter.census.is_complete = counter.census.checked + counter.census.unreadable == total
    if counter.census.is_complete:
        counter.note_chance()
    counter.send()
    return counter


def _read_column(column: Column, rows: np.ndarray, indices: np.ndarray, checker: Checker) -> Iterator[Reading]:
    """Reads some rows of a column. `indices` are what the loader's dataset calls those rows."""
    start, count = 0, 16
    while start < len(rows):
        values, owners = column(part := rows[start : start + count])
        yield Reading(len(part), _bad_rows(values, owners, indices[start:], checker), _counts(values))
        start, count = start + count, max(_VALUES_AT_ONCE * len(part) // max(len(values), 1) // 8, 1)


def _read_field(reader: _Reader, field: Field, checker: Checker) -> Iterator[Reading]:
    feed = field.feed
    everything = np.arange(len(feed.dataset))
    parts = [(feed.dataset, everything, everything)] if feed.fetch else parts_of(feed.dataset, everything, everything)
    for dataset, rows, indices in parts:
        column = None if reader.range_may_vary and not feed.stacks else adapter_for(dataset).column(field, checker)
        yield from _read_column(column, rows, indices, checker) if column else reader.read_all(indices.tolist())


class _Reader:
    """Reads samples as the loader does, and with as many workers. To those it is a dataset of readings."""

    def __init__(self, field: Field, checker: Checker, size: float, about: Callable[[Sample], str | None]) -> None:
        self._feed, self._path, self._checker, self._about = field.feed, field.path, checker, about
        self._batch_size, self._size = max(map(len, field.batch.epoch.indices)), size
        self._steady = 0
        self._axes = [
            (path, axis)
            for path, tensor in field.batch.fields.items()
            for axis, length in enumerate(tensor.shape)
            if length == self._size and (axis or length != len(field.batch.indices))
        ]

    @property
    def range_may_vary(self) -> bool:
        return bool(self._axes)

    def read_all(self, indices: list[int]) -> Iterator[Reading]:
        start, count = 0, self._batch_size
        if self._feed.workers:
            chunks = [indices[at : at + count] for at in range(0, len(indices), count)]
            options: Any = {
                "num_workers": self._feed.workers,
                "worker_init_fn": self._start_worker,
                "collate_fn": _same,
            }
            yield from map(_raised, DataLoader(self, None, sampler=chunks, **options))  # type: ignore[arg-type]
            return
        while start < len(indices):
            began = time.monotonic()
            yield _raised(self[indices[start : start + count]])
            start, count = start + count, count * 2 if time.monotonic() - began < _CHUNK_SECONDS else count

    def __getitem__(self, indices: list[int]) -> Reading | RangeVaries:
        try:
            samples = self._feed.samples(indices)
            reading = self._stacked(samples) if self._feed.stacks else self._collated(samples)
            steady = [bad for bad in reading.bad if self._is_steady(bad)]
            return reading._replace(bad=steady, unsteady=len(reading.bad) - len(steady))
        except RangeVaries as error:
            return error
        except Exception:
            if len(indices) == 1:
                return Reading(0, [], {}, unreadable=1)
            halves = self[indices[: len(indices) // 2]], self[indices[len(indices) // 2 :]]
            return next((half for half in halves if isinstance(half, RangeVaries)), None) or _joined(halves)

    def _is_steady(self, bad: Bad) -> bool:
        """Whether a sample is bad each time. Once several in a row have been, the rest are not read again."""
        if self._steady >= _STEADY_AFTER:
            return True
        is_steady = holds_it_again(bad.index, self._feed, self._path, self._checker)
        self._steady = self._steady + 1 if is_steady else 0
        return is_steady

    def _start_worker(self, number: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._feed.dataset)  # which the user's function may set up
        if self._feed.start_worker:
            self._feed.start_worker(number)

    def _stacked(self, samples: list[Sample]) -> Reading:
        """Reads samples by stacking only this field."""
        if self._axes:
            self._check_range(self._feed.batch_of(samples[:1]))
        leaves = self._feed.collate([leaf_at(sample.data, self._path) for sample in samples])
        values, owners = flattened(self._checker.used(_numbers(leaves)))
        rows = _bad_rows(values, owners, np.arange(len(samples)), self._checker)
        return Reading(
            len(samples), [self._bad(samples[one.index], one.values, one.count) for one in rows], _counts(values)
        )

    def _collated(self, samples: list[Sample]) -> Reading:
        bad, seen = [], []
        for start in range(0, len(samples), self._batch_size):
            self._check_range(batch := self._feed.batch_of(some := samples[start : start + self._batch_size]))
            seen.append((values := self._checker.used(_numbers(batch[self._path]))).reshape(-1))
            if (is_bad := self._checker.is_bad(values)).any():
                bad += self._holders(some, is_bad)
        return Reading(len(samples), bad, _counts(np.concatenate(seen)))

    def _holders(self, samples: list[Sample], is_bad: np.ndarray) -> list[Bad]:
        """The samples that hold the bad values.

        Those in the bad rows are tried first, and the rest only while some bad value has no sample.
        """
        suspects = set(np.flatnonzero(is_bad.any(1)).tolist())
        found, unexplained = {}, int(is_bad.sum())
        for at in sorted(range(len(samples)), key=lambda at: at not in suspects):
            if unexplained > 0 and (values := held_by(samples[at], self._feed, self._path, self._checker)):
                found[at] = self._bad(samples[at], list(values), values.total())
                unexplained -= values.total()
        return [found[at] for at in sorted(found)]

    def _bad(self, sample: Sample, values: list[Number], count: int) -> Bad:
        return Bad(sample.index, values, self._about(sample), count)

    def _check_range(self, batch: dict[Any, torch.Tensor]) -> None:
        if any(batch[path].shape[axis] != self._size for path, axis in self._axes):
            raise RangeVaries


def _same(value: Any) -> Any:
    return value


def _raised(reading: Reading | RangeVaries) -> Reading:
    if isinstance(reading, RangeVaries):
        raise reading
    return reading


def _joined(readings: Sequence[Any]) -> Reading:
    counts: collections.Counter[int] = collections.Counter()
    for reading in readings:
        counts.update(reading.counts)
    bad = [one for reading in readings for one in reading.bad]
    checked, unreadable = sum(one.checked for one in readings), sum(one.unreadable for one in readings)
    return Reading(checked, bad, counts, unreadable, sum(one.unsteady for one in readings))


def _numbers(tensor: torch.Tensor) -> np.ndarray:
    with torch._C.DisableTorchFunction():
        values = numbers_of(tensor) if is_real(tensor) else None
    if values is None:
        raise ValueError("it has no values")
    return values


def _bad_rows(values: np.ndarray, owners: np.ndarray, indices: np.ndarray, checker: Checker) -> list[Bad]:
    is_bad = checker.is_bad(values)
    values, owners = values[is_bad], owners[is_bad]
    is_new = np.ones(len(values), bool)  # a mask has long runs of one value
    is_new[1:] = (values[1:] != values[:-1]) | (owners[1:] != owners[:-1])
    found: dict[int, dict[Number, None]] = collections.defaultdict(dict)
    for index, value in zip(indices[owners[is_new]].tolist(), values[is_new].tolist()):
        found[index][plain_number(value)] = None
    rows, counts = np.unique(owners, return_counts=True)
    count_of = dict(zip(indices[rows].tolist(), counts.tolist()))
    return [Bad(index, list(own), None, count_of[index]) for index, own in found.items()]


def _counts(values: np.ndarray) -> dict[int, int]:
    if values.dtype.kind not in "iu" or not len(values):
        return {}
    least = int(values.min())
    if int(values.max()) - least > 1 << 20:
        distinct, counts = np.unique(values, return_counts=True)
        return dict(zip(distinct.tolist(), counts.tolist()))
    counts = np.bincount(values.astype(np.int64) - least)
    return dict(zip((np.flatnonzero(counts) + least).tolist(), counts[counts > 0].tolist()))
