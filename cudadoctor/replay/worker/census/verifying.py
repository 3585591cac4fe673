"""Which samples of a batch really hold a bad value. A collate function may sort, drop or pad, so rows prove nothing."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....report import Number, plain_number
from ....rules import Requirement
from .feeds import Feed, Path, Sample, leaf_at, leaves_of, numbers_of
from .sources import Field, Length

_MOST_SPECIAL_TOKENS = 2  # a collate function may add a start and an end

Values = collections.Counter[Number]


class Checker:
    """Applies one op's requirement to one field."""

    def __init__(self, requirement: Requirement, row_shape: Sequence[int], columns: np.ndarray | None) -> None:
        self.requirement, self._width, self._columns = requirement, torch.Size(row_shape).numel(), columns

    def used(self, values: np.ndarray) -> np.ndarray:
        """The part of these rows that the op would be given, with a row for each."""
        rows = values.reshape(len(values), -1) if values.ndim else values.reshape(1, 1)
        if self._columns is None or (rows.shape[1] != self._width and len(self._columns) >= self._width - 1):
            return rows
        if rows.shape[1] != self._width:
            raise ValueError("the op is given some columns, and these rows have another shape")
        return rows[:, self._columns]

    def is_bad(self, values: np.ndarray) -> np.ndarray:
        return ~self.requirement.allows(values if values.dtype.kind == "f" else values.astype(np.int64, copy=False))

    def bad_values(self, values: np.ndarray) -> Values:
        distinct, counts = np.unique(values[self.is_bad(values)], return_counts=True)
        return Values(dict(zip(map(plain_number, distinct.tolist()), counts.tolist())))


def held_by(sample: Sample, feed: Feed, path: Path, checker: Checker) -> Values:
    """The bad values that a batch of this sample alone would have, less any that the collate function adds."""
    alone = feed.batch_of([sample])
    values = checker.used(_array(alone[path]))
    if not (found := checker.bad_values(values)):
        return found
    own = [numbers for _, leaf in leaves_of(sample.data) if (numbers := numbers_of(leaf)) is not None]
    if held := {value: count for value, count in found.items() if any(_has(one, value) for one in own)}:
        return Values(held)
    stored = _stored(sample, path)
    if stored is not None and stored.size < alone[path].numel():
        return Values()  # it was padded
    # The values were made from the sample, as tokens are from a text. Any that are random will not come again.
    again = checker.bad_values(_without_padding(checker.used(_array(feed.batch_of([sample])[path])), alone))
    return found & again


def samples_behind(field: Field, samples: list[Sample], checker: Checker) -> list[Sample | None]:
    """The sample behind each of the field's bad values."""
    feed, tensor = field.batch.epoch.feed, field.tensor
    assert feed
    width, has_rows = tensor.shape[1:].numel(), tensor.shape[:1] == (len(field.batch.indices),)
    if feed.stacks and has_rows and field.is_unaltered:
        by_index = {sample.index: sample for sample in samples}
        return [by_index.get(field.batch.indices[place // width]) for place in field.bad]
    if feed.batch_of(samples[:1]).keys() != field.batch.fields.keys():
        return []  # the batch is a list with an entry for each sample, so this path is not a field
    held = [(sample, values) for sample in samples if (values := held_by(sample, feed, field.path, checker))]
    alone = [feed.batch_of([sample]) for sample, _ in held] if has_rows and len(held) > 1 else []
    likeness: dict[tuple[int, int], int] = {}
    found: list[Sample | None] = []
    for place, value in zip(field.bad, map(plain_number, _array(tensor).reshape(-1)[field.bad].tolist())):
        holders, row = [at for at, (_, values) in enumerate(held) if values[value] > 0], place // width
        for at in holders if alone else ():
            if (at, row) not in likeness:
                likeness[at, row] = _likeness(alone[at], field.batch.fields, row)
        best = max(holders, key=lambda at: likeness.get((at, row), 0), default=None)
        found.append(None if best is None else held[best][0])
        if best is not None:
            held[best][1][value] -= 1
    return found


def length_of(sample: Sample, source: Length) -> int:
    """A sample's length, without any padding that the collate function adds."""
    assert source.batch.epoch.feed
    alone, stored = source.batch.epoch.feed.batch_of([sample]), _stored(sample, source.path)
    length, mask = alone[source.path].shape[source.axis], alone.get(("attention_mask",))
    if stored is not None and stored.ndim:
        return length if length - len(stored) <= _MOST_SPECIAL_TOKENS else len(stored)
    return length if mask is None else int(_array(mask).sum())


def _array(tensor: Tensor) -> np.ndarray:
    array = numbers_of(tensor)
    assert array is not None
    return array


def _has(numbers: np.ndarray, value: Number) -> bool:
    return bool(np.isnan(numbers).any() if value == "nan" else (numbers == float(value)).any())


def _stored(sample: Sample, path: Path) -> np.ndarray | None:
    try:
        return numbers_of(leaf_at(sample.data, path))
    except (LookupError, AttributeError, TypeError):
        return None


def _without_padding(values: np.ndarray, batch: dict[Path, Tensor]) -> np.ndarray:
    """Where no mask says what that is, it is a value that repeats at either end."""
    values, mask = values.reshape(-1), batch.get(("attention_mask",))
    if mask is not None and mask.numel() == len(values):
        return values[_array(mask).reshape(-1) != 0]
    ends = [end for end, neighbour in (values[:2], values[:-3:-1]) if end == neighbour] if len(values) > 1 else []
    return values[~np.isin(values, ends)]


def _likeness(alone: dict[Path, Any], batch: dict[Path, Tensor], row: int) -> int:
    """The number of fields in which this row begins as the sample does. It tells apart samples with one bad value."""
    pairs = (
        (numbers_of(alone[path]), numbers_of(field))
        for path, field in batch.items()
        if field.dim() and row < len(field)
    )
    return sum(
        own is not None and rows is not None and np.array_equal(own.reshape(-1), rows[row].reshape(-1)[: own.size])
        for own, rows in pairs
    )
