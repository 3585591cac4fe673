"""Datasets that are Arrow tables."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .....libraries import is_instance
from ...loaders import Feed, Path, numbers_of
from ..sources import Field
from ..verifying import Checker, flattened
from .adapter import Adapter, Alias, Column


class Table(Adapter):
    """A Hugging Face `Dataset`."""

    @staticmethod
    def fits(dataset: Any) -> bool:
        return is_instance(dataset, "datasets.Dataset")

    def identity(self) -> Hashable:
        """Trainer makes a new object for each evaluation. A format's own function may be another in each."""
        return self.dataset._fingerprint, id(self.dataset.format["format_kwargs"].get("transform"))

    def stands_for(self, other: Any) -> bool:
        if not (self.fits(other) and _has_columns_of(self.dataset, other)):
            return False
        order = self.dataset._indices
        return order is None or (other._indices is not None and order.table == other._indices.table)

    def is_like(self, other: Any) -> bool:
        return self.fits(other) and set(other.column_names) <= set(self.dataset.column_names)

    def may_be_called(self, value: Any) -> bool:
        return self.fits(value)

    def column(self, field: Field, checker: Checker) -> Column | None:
        """The column of which the batch that failed is a padded copy."""
        table = self.dataset
        batch = numbers_of(field.tensor)
        if table is not field.feed.dataset or table.format["type"] == "custom" or batch is None or not checker.uses_all:
            return None
        for name in sorted(table.column_names, key=lambda name: not str(field.path[-1]).startswith(name)):
            column = self._column_named(name)
            if column and _is_padded_copy(batch, *column(np.array(field.batch.indices))):
                return column
        return None

    def alias(self, variables: Sequence[tuple[str, Any]], feed: Feed, path: Path) -> Alias | None:
        """Trainer drops unused columns, which makes a new object. The user's own table has them all."""
        own = super().alias(variables, feed, path)
        if own and "." not in own.name:
            return own
        fuller = [(name, one) for name, one in variables if one is not self.dataset and self.fits(one)]
        fuller = [(name, one) for name, one in fuller if Table(one).stands_for(self.dataset)]
        if not path:  # for the dataset's own name, a split comes before the table that it was selected from
            fuller.sort(key=lambda one: len(one[1]) != len(self.dataset))
        for name, full in fuller:
            if full._indices is None:
                return Alias(name, full, self._stored_row, has_the_same_rows=len(full) == len(self.dataset))
            return Alias(name, full)
        return own

    def texts(self, row: Any) -> list[str]:
        columns = (one for one in self.dataset.data.columns if str(one.type).endswith("string"))
        return [column[self._stored_row(row)].as_py() or "" for column in columns]

    def _stored_row(self, row: int) -> int:
        order = self.dataset._indices
        return row if order is None else order.column(0)[row].as_py()

    def _column_named(self, name: str) -> Column | None:
        import pyarrow as pa
        import pyarrow.compute as pc

        data, order = self.dataset.data.column(name), self.dataset._indices
        lists = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
        is_list = any(is_one(data.type) for is_one in lists)
        kind = data.type.value_type if is_list else data.type
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)) or data.null_count:
            return None

        def read(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            taken = _take(data, rows if order is None else order.column(0).take(rows).to_numpy())
            if not is_list:
                return flattened(taken.to_numpy(zero_copy_only=False).reshape(-1, 1))
            lengths = pc.list_value_length(taken).to_numpy()
            return taken.flatten().to_numpy(zero_copy_only=False), np.repeat(np.arange(len(rows)), lengths)

        return read


def _take(data: Any, rows: np.ndarray) -> Any:
    """Some rows of a column. Taking them from the whole would first join its pieces, which can be gigabytes."""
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


def _has_columns_of(full: Any, reduced: Any) -> bool:
    columns = reduced.column_names
    return set(columns) <= set(full.column_names) and full.data.select(columns).table == reduced.data.table
