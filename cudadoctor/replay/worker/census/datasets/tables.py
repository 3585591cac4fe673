"""Datasets that are Arrow tables."""

from __future__ import annotations

from collections.abc import Sequence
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
        own, order = super().alias(variables, feed, path), self.dataset._indices
        if own and "." not in own.name:
            return own
        for name, full in variables:
            if full is not self.dataset and self.fits(full) and _has_columns_of(full, self.dataset):
                if full._indices is None:
                    return Alias(name, full, self._stored_row)
                if order is not None and full._indices.table == order.table:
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
