"""Datasets whose fields are whole tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import TensorDataset

from ...cuda.marks import is_real
from ...loaders import Feed, Path, numbers_of
from ..sources import Field
from ..verifying import Checker, flattened
from .adapter import Adapter, Alias, Column


def column_of_array(array: np.ndarray, checker: Checker) -> Column:
    return lambda rows: flattened(checker.used(array[rows]))


class Tensors(Adapter):
    """A `TensorDataset`."""

    @staticmethod
    def fits(dataset: Any) -> bool:
        return type(dataset) is TensorDataset

    def identity(self) -> Hashable:
        return tuple(map(id, self.dataset.tensors))

    def may_be_called(self, value: Any) -> bool:
        return value is self.dataset or any(value is tensor for tensor in self.dataset.tensors)

    def tensor_of(self, feed: Feed, path: Path) -> Tensor | None:
        return self.dataset.tensors[path[0]] if feed.stacks and path else None

    def column(self, field: Field, checker: Checker) -> Column | None:
        whole = self.tensor_of(field.feed, field.path)
        array = numbers_of(whole) if whole is not None and is_real(whole) else None
        return None if array is None else column_of_array(array, checker)

    def alias(self, variables: Sequence[tuple[str, Any]], feed: Feed, path: Path) -> Alias | None:
        whole = self.tensor_of(feed, path)
        own = (Alias(name, whole) for name, value in variables if value is whole and whole is not None)
        return super().alias(variables, feed, path) or next(own, None)
