"""Reads one field for a whole dataset, without the model, in the fastest way that gives the same values."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset, get_worker_info

from ....report import Number, plain_number
from ..checking.placeholders import is_real
from .feeds import Feed, Sample, leaf_at, numbers_of, parts_of
from .naming import is_table
from .sources import Field
from .verifying import Checker, held_by

_VALUES_AT_ONCE, _CHUNK_SECONDS = 1 << 22, 0.005


class Bad(NamedTuple):
    """A sample that holds bad values."""

    index: Any
    values: list[Number]
    about: str | None = None


class Reading(NamedTuple):
    """What was found in some samples."""

    checked: int
    bad: list[Bad]
    counts: dict[int, int]
    """How often each whole number occurs in them."""
    unreadable: int = 0


class RangeVaries(Exception):
    """The op's range is a size of the batch, so it cannot be applied to another batch."""


Column = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""For some rows: their values in one vector, and which of those rows each value is in."""


def column_of_array(array: np.ndarray, checker: Checker) -> Column:
    return lambda rows: _flat(checker.used(array[rows]))


def read_column(column: Column, rows: np.ndarray, indices: np.ndarray, checker: Checker) -> Iterator[Reading]:
    """Reads some rows of a column. `indices` are what the loader's dataset calls those rows."""
    start, count = 0, 16
    while start < len(rows):
        values, owners = column(part := rows[start : start + count])
        yield Reading(len(part), _bad_rows(values, owners, indices[start:], checker), _counts(values))
        start, count = start + count, max(_VALUES_AT_ONCE * len(part) // max(len(values), 1) // 8, 1)


def read_field(field: Field, checker: Checker, about: Callable[[Sample], str | None]) -> Iterator[Reading]:
    feed = field.batch.epoch.feed
    assert feed
    reader, everything = _Reader(feed, field, checker, about), np.arange(len(feed.dataset))
    parts = [(feed.dataset, everything, everything)] if feed.fetch else parts_of(feed.dataset, everything, everything)
    for dataset, rows, indices in parts:
        column = None if reader.range_may_vary and not feed.stacks else _column_of(dataset, field, checker)
        yield from read_column(column, rows, indices, checker) if column else reader.read_all(indices.tolist())


def _column_of(dataset: Any, field: Field, checker: Checker) -> Column | None:
    """The field as a column, if the dataset keeps it in one piece, as the batch that failed has shown."""
    feed = field.batch.epoch.feed
    assert feed
    if type(dataset) is TensorDataset and feed.stacks:
        whole = dataset.tensors[field.path[0]]
        array = numbers_of(whole) if is_real(whole) else None
        return None if array is None else column_of_array(array, checker)
    if (
        not is_table(dataset)
        or dataset is not feed.dataset
        or dataset.format["type"] == "custom"
        or field.columns is not None
    ):
        return None
    batch = numbers_of(field.tensor)
    for name in sorted(dataset.column_names, key=lambda name: not str(field.path[-1]).startswith(name)):
        column = _column_of_table(dataset, name)
        if column and batch is not None and _is_padded_copy(batch, *column(np.array(field.batch.indices))):
            return column
    return None


def _column_of_table(table: Any, name: str) -> Column | None:
    import pyarrow as pa
    import pyarrow.compute as pc

    data = table.data.column(name)
    is_list = pa.types.is_list(data.type) or pa.types.is_large_list(data.type) or pa.types.is_fixed_size_list(data.type)
    kind = data.type.value_type if is_list else data.type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)) or data.null_count:
        return None

    def read(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = rows if table._indices is None else table._indices.column(0).take(rows).to_numpy()
        # Taking from the whole column would first join its pieces, which can be gigabytes.
        taken = _take(data, rows)
        if not is_list:
            return _flat(taken.to_numpy(zero_copy_only=False).reshape(-1, 1))
        lengths = pc.list_value_length(taken).to_numpy()
        return taken.flatten().to_numpy(zero_copy_only=False), np.repeat(np.arange(len(rows)), lengths)

    return read


def _take(data: Any, rows: np.ndarray) -> Any:
    import pyarrow as pa

    starts, order = np.cumsum([0, *map(len, data.chunks)]), np.argsort(rows)
    groups = np.split(rows[order].astype(np.int64), np.searchsorted(rows[order], starts[1:-1]))
    pieces = [chunk.take(group - start) for chunk, group, start in zip(data.chunks, groups, starts) if len(group)]
    return pa.concat_arrays(pieces).take(np.argsort(order))


def _is_padded_copy(batch: np.ndarray, values: np.ndarray, owners: np.ndarray) -> bool:
    rows = batch.reshape(len(batch), -1) if batch.ndim else batch.reshape(1, 1)
    stored = np.split(values, np.searchsorted(owners, np.arange(1, len(rows))))
    return len(rows) == owners.max(initial=0) + 1 and all(
        np.array_equal(row[: len(own)], own) or np.array_equal(row[len(row) - len(own) :], own)
        for row, own in zip(rows, stored)
    )


class _Reader:
    """Reads samples as the loader does, and with as many workers. To those it is a dataset of readings."""

    def __init__(self, feed: Feed, field: Field, checker: Checker, about: Callable[[Sample], str | None]) -> None:
        self._feed, self._path, self._checker, self._about = feed, field.path, checker, about
        self._batch_size, self._size = max(map(len, field.batch.epoch.indices)), checker.requirement.high + 1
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
            return self._stacked(samples) if self._feed.stacks else self._collated(samples)
        except RangeVaries as error:
            return error
        except Exception:
            if len(indices) == 1:
                return Reading(0, [], {}, unreadable=1)
            halves = self[indices[: len(indices) // 2]], self[indices[len(indices) // 2 :]]
            return next((half for half in halves if isinstance(half, RangeVaries)), None) or _joined(halves)

    def _start_worker(self, number: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._feed.dataset)  # which the user's function may set up
        if self._feed.start_worker:
            self._feed.start_worker(number)

    def _stacked(self, samples: list[Sample]) -> Reading:
        """Reads samples by stacking only this field."""
        if self._axes:
            self._check_range(self._feed.batch_of(samples[:1]))
        leaves = self._feed.collate([leaf_at(sample.data, self._path) for sample in samples])
        values, owners = _flat(self._checker.used(_numbers(leaves)))
        rows = _bad_rows(values, owners, np.arange(len(samples)), self._checker)
        return Reading(len(samples), [self._bad(samples[one.index], one.values) for one in rows], _counts(values))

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
                found[at], unexplained = self._bad(samples[at], list(values)), unexplained - values.total()
        return [found[at] for at in sorted(found)]

    def _bad(self, sample: Sample, values: list[Number]) -> Bad:
        return Bad(sample.index, values, self._about(sample))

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
    return Reading(sum(one.checked for one in readings), bad, counts, sum(one.unreadable for one in readings))


def _numbers(tensor: torch.Tensor) -> np.ndarray:
    with torch._C.DisableTorchFunction():
        values = numbers_of(tensor) if is_real(tensor) else None
    if values is None:
        raise ValueError("it has no values")
    return values


def _flat(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return rows.reshape(-1), np.repeat(np.arange(len(rows), dtype=np.int32), rows.shape[1])


def _bad_rows(values: np.ndarray, owners: np.ndarray, indices: np.ndarray, checker: Checker) -> list[Bad]:
    is_bad = checker.is_bad(values)
    values, owners = values[is_bad], owners[is_bad]
    is_new = np.ones(len(values), bool)  # a mask has long runs of one value
    is_new[1:] = (values[1:] != values[:-1]) | (owners[1:] != owners[:-1])
    found: dict[int, dict[Number, None]] = collections.defaultdict(dict)
    for index, value in zip(indices[owners[is_new]].tolist(), values[is_new].tolist()):
        found[index][plain_number(value)] = None
    return [Bad(index, list(own)) for index, own in found.items()]


def _counts(values: np.ndarray) -> dict[int, int]:
    if values.dtype.kind not in "iu" or not len(values):
        return {}
    least = int(values.min())
    if int(values.max()) - least > 1 << 20:
        distinct, counts = np.unique(values, return_counts=True)
        return dict(zip(distinct.tolist(), counts.tolist()))
    counts = np.bincount(values.astype(np.int64) - least)
    return dict(zip((np.flatnonzero(counts) + least).tolist(), counts[counts > 0].tolist()))
