"""Datasets that only hand on the samples of others."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ...loaders.feeds import plain_index, reads_as
from .adapter import Adapter, Part


class Selection(Adapter):
    """A `Subset`, such as `random_split` makes."""

    @staticmethod
    def fits(dataset: Any) -> bool:
        return reads_as(dataset, Subset)

    def identity(self) -> Hashable:
        indices = self.dataset.indices
        return indices if isinstance(indices, range) else hash(np.asarray(indices).tobytes())

    def wrapped(self) -> Sequence[Any]:
        return [self.dataset.dataset]

    def inner(self, index: Any) -> tuple[Any, Any]:
        return self.dataset.dataset, plain_index(self.dataset.indices[index])

    def parts(self, rows: np.ndarray, indices: np.ndarray) -> list[Part]:
        return [Part(self.dataset.dataset, np.asarray(self.dataset.indices)[rows], indices)]


class Concatenation(Adapter):
    """A `ConcatDataset`."""

    @staticmethod
    def fits(dataset: Any) -> bool:
        return reads_as(dataset, ConcatDataset)

    def identity(self) -> Hashable:
        return None

    def wrapped(self) -> Sequence[Any]:
        return self.dataset.datasets

    def inner(self, index: Any) -> tuple[Any, Any]:
        starts = [0, *self.dataset.cumulative_sizes]
        part = int(np.searchsorted(starts, index, side="right")) - 1
        return self.dataset.datasets[part], index - starts[part]

    def parts(self, rows: np.ndarray, indices: np.ndarray) -> list[Part]:
        ends = self.dataset.cumulative_sizes
        parts = []
        for dataset, start, end in zip(self.dataset.datasets, [0, *ends], ends):
            is_inside = (start <= rows) & (rows < end)
            parts.append(Part(dataset, rows[is_inside] - start, indices[is_inside]))
        return parts
