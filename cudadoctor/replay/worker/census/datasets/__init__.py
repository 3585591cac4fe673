"""One adapter for each kind of dataset: what lies inside it, how to read a field at once, and what it is called."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from .adapter import Adapter, Alias, Column, Part
from .tables import Table
from .tensors import Tensors, column_of_array
from .wrappers import Concatenation, Selection

__all__ = [
    "Adapter",
    "Alias",
    "Column",
    "Concatenation",
    "Selection",
    "Table",
    "Tensors",
    "adapter_for",
    "are_alike",
    "column_of_array",
    "identity_of",
    "inside",
    "parts_of",
    "unwrapped",
]

_ADAPTERS = (Selection, Concatenation, Tensors, Table, Adapter)


def adapter_for(dataset: Any) -> Adapter:
    return next(adapter for adapter in _ADAPTERS if adapter.fits(dataset))(dataset)


def inside(dataset: Any) -> Iterator[Any]:
    """The dataset, and each one that it wraps."""
    yield dataset
    for inner in adapter_for(dataset).wrapped():
        yield from inside(inner)


def identity_of(dataset: Any) -> Hashable:
    """A key that two datasets share if they are sure to have the same samples. It holds while one of them lives."""
    adapter = adapter_for(dataset)
    return adapter.identity(), *map(identity_of, adapter.wrapped())


def are_alike(dataset: Any, other: Any) -> bool:
    """Whether two datasets look like splits of the same data."""
    return adapter_for([*inside(dataset)][-1]).is_like([*inside(other)][-1])


def unwrapped(dataset: Any, index: Any) -> Iterator[tuple[Any, Any]]:
    """The dataset and each one inside it that holds this sample, with the sample's index there."""
    yield dataset, index
    if inner := adapter_for(dataset).inner(index):
        yield from unwrapped(*inner)


def parts_of(dataset: Any, rows: np.ndarray, indices: np.ndarray) -> Iterator[Part]:
    """Each innermost dataset of many samples, with their rows in it."""
    parts = adapter_for(dataset).parts(rows, indices)
    if parts is None and len(rows):
        yield Part(dataset, rows, indices)
    for part in parts or ():
        yield from parts_of(*part)
