"""Whether a sample holds a bad value, where no trail can say: when collate builds from numbers, lists or text."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ....report import Number, plain_number
from ....rules import Requirement
from ..loaders import Feed, Path, Sample, leaf_at, leaves_of, numbers_of
from .sources import ALL, Columns, Field, Length

_MOST_SPECIAL_TOKENS = 2  # a collate function may add a start and an end
_READINGS, _READINGS_NEEDED = 4, 2

Values = collections.Counter[Number]


class Checker:
    """Tells the bad values in the part of one field that an op is given."""

    def __init__(self, is_bad: Callable[[np.ndarray], np.ndarray], columns: Columns = ALL, width: int = 0) -> None:
        self.is_bad, self._columns, self._width = is_bad, columns, width

    @classmethod
    def of(cls, requirement: Requirement, columns: Columns, width: int) -> Checker:
        def is_bad(values: np.ndarray) -> np.ndarray:
            return ~requirement.allows(values if values.dtype.kind == "f" else values.astype(np.int64, copy=False))

        return cls(is_bad, columns, width)

    @classmethod
    def like(cls, field: Field) -> Checker:
        """A checker for the very values that became bad ones, whatever was done to them on the way."""
        own = np.unique(_array(field.values))
        return cls(lambda values: np.isin(values, own) | ((values != values) & (own != own).any()))

    @property
    def uses_all(self) -> bool:
        return self._columns is ALL

    def used(self, values: np.ndarray) -> np.ndarray:
        """The part of these rows that the op would be given, with a row for each."""
        rows = values.reshape(len(values), -1) if values.ndim else values.reshape(1, 1)
        if not isinstance(self._columns, slice) and rows.shape[1] != self._width:
            raise ValueError("the op is given some columns, and these rows have another shape")
        return rows[:, self._columns]

    def bad_values(self, values: np.ndarray) -> Values:
        distinct, counts = np.unique(values[self.is_bad(values)], return_counts=True)
        return Values(dict(zip(map(plain_number, distinct.tolist()), counts.tolist())))


def flattened(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All the values in one vector, and the row of each."""
    return rows.reshape(-1), np.repeat(np.arange(len(rows), dtype=np.int32), rows.shape[1])


def held_by(sample: Sample, feed: Feed, path: Path, checker: Checker) -> Values:
    """The bad values that a batch of this sample alone would have, less any that the collate function adds."""
    alone = feed.batch_of([sample])
    values = checker.used(_array(alone[path]))
    if not (found := checker.bad_values(values)) or feed.stacks:
        return found
    own = [numbers for _, leaf in leaves_of(sample.data) if (numbers := numbers_of(leaf)) is not None]
    if held := {value: count for value, count in found.items() if any(has(one, value) for one in own)}:
        return Values(held)
    stored = _stored(sample, path)
    if stored is not None and stored.size < alone[path].numel():
        return Values()  # it was padded
    # The values were made from the sample, as tokens are from a text. Any that are random will not come again.
    again = checker.bad_values(_without_padding(checker.used(_array(feed.batch_of([sample])[path])), alone))
    return found & again


def holds_it_again(index: Any, feed: Feed, path: Path, checker: Checker) -> bool:
    """Whether a sample is bad when it is read again. It may have had a random partner's value, or a random crop."""
    seen = 0
    for _ in range(_READINGS):
        seen += any(held_by(sample, feed, path, checker) for sample in feed.samples([index]))
        if seen == _READINGS_NEEDED:
            return True
    return False


def samples_behind(field: Field, samples: list[Sample]) -> list[Sample | None]:
    """The sample behind each of the field's values. A collate function may sort, drop or pad, so rows prove nothing."""
    feed, tensor, checker = field.feed, field.tensor, Checker.like(field)
    width, has_rows = tensor.shape[1:].numel(), tensor.shape[:1] == (len(field.batch.indices),)
    if feed.batch_of(samples[:1]).keys() != field.batch.fields.keys():
        return []  # the batch is a list with an entry for each sample, so this path is not a field
    held = [(sample, values) for sample in samples if (values := held_by(sample, feed, field.path, checker))]
    alone = [feed.batch_of([sample]) for sample, _ in held] if has_rows and len(held) > 1 else []
    likeness: dict[tuple[int, int], int] = {}
    found: list[Sample | None] = []
    for place, value in zip(field.places.tolist(), map(plain_number, _array(field.values).tolist())):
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


def has(numbers: np.ndarray, value: Number) -> bool:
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
