"""What the census asks of a dataset, with the answers for one of which nothing is known."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...loaders import Feed, Path
from ..sources import Field
from ..verifying import Checker

Column = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""For some rows: their values in one vector, and which of those rows each value is in."""


class Part(NamedTuple):
    """Some rows of a dataset."""

    dataset: Any
    rows: np.ndarray
    indices: np.ndarray
    """What the loader's own dataset calls those rows."""


class Alias(NamedTuple):
    """A variable through which a dataset's samples can be reached."""

    name: str
    holder: Any
    row_of: Callable[[Any], Any] = lambda index: index
    has_the_same_rows: bool = True
    """False if the variable has more rows than the dataset."""


class Adapter:
    """Any dataset with a `__getitem__`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @staticmethod
    def fits(dataset: Any) -> bool:
        return True

    def identity(self) -> Hashable:
        """What makes its samples what they are, apart from any datasets inside it."""
        return id(self.dataset)

    def stands_for(self, other: Any) -> bool:
        """Whether a library has made the other dataset of this one's samples."""
        return False

    def is_like(self, other: Any) -> bool:
        return type(other) is type(self.dataset)

    def may_be_called(self, value: Any) -> bool:
        """Whether `alias` could choose a variable with this value."""
        return value is self.dataset

    def wrapped(self) -> Sequence[Any]:
        """For a wrapper, the datasets inside it."""
        return ()

    def inner(self, index: Any) -> tuple[Any, Any] | None:
        """For a wrapper, the dataset that holds a sample, and its index there."""
        return None

    def parts(self, rows: np.ndarray, indices: np.ndarray) -> list[Part] | None:
        """The same for many samples."""
        return None

    def column(self, field: Field, checker: Checker) -> Column | None:
        """The field as a column, if the dataset keeps it in one piece."""
        return None

    def alias(self, variables: Sequence[tuple[str, Any]], feed: Feed, path: Path) -> Alias | None:
        """The best name among these, which come shortest first."""
        name = next((name for name, value in variables if value is self.dataset), None)
        if name and hasattr(type(self.dataset), "iloc"):  # a frame takes a column's name in brackets
            name += ".iloc"
        return Alias(name, self.dataset) if name else None

    def texts(self, row: Any) -> list[str]:
        """The texts of a sample that its loader leaves out."""
        return []
