"""The bad records of a stream. They cannot be asked for again, so each is known by its other fields."""

from __future__ import annotations

import numpy as np
import torch

from ....report import plain_number
from ..loaders import Batch, Items, Path, numbers_of, rows_in
from .counting import Bad
from .naming import shortened
from .sources import Field

_MOST_FIELDS, _MOST_NUMBERS = 4, 8


def records_behind(field: Field, values: torch.Tensor) -> list[Bad | None]:
    """The record behind each of the bad values that have come from a field, if that has a row for each record."""
    batch = field.batch
    if batch.epoch.items is Items.BATCHES:
        rows = np.zeros(len(field.places), np.int64)
    elif field.tensor.shape[:1] == (rows_in(batch.fields, batch.texts),):
        rows = field.places // field.tensor.shape[1:].numel()
    else:
        return []
    found = {}
    for row in np.unique(rows).tolist():
        own = values[torch.from_numpy(rows == row)]
        distinct = list(map(plain_number, own.unique().tolist()))
        found[row] = Bad(batch.start + row, distinct, _other_fields(batch, row, field.path), len(own))
    return list(map(found.get, rows.tolist()))


def _other_fields(batch: Batch, row: int, bad_path: Path) -> str | None:
    if batch.epoch.items is Items.BATCHES:
        return None
    count = rows_in(batch.fields, batch.texts)
    shown = {path: shortened(texts[row]) for path, texts in batch.texts.items() if len(texts) == count}
    arrays = [(path, view.whole()) for path, view in batch.views.items() if view.region.shape[:1] == (count,)]
    for path, whole in sorted(arrays, key=lambda one: (one[0] == bad_path, one[1] is None or one[1].dim())):
        numbers = None if whole is None else numbers_of(whole[row])
        if numbers is not None and not numbers.ndim and path != bad_path:
            shown[path] = f"{numbers.item():g}" if numbers.dtype.kind == "f" else str(numbers.item())
        elif numbers is not None and numbers.ndim == 1 and numbers.dtype.kind in "iu" and not batch.texts:
            shown[path] = " ".join(map(str, numbers[:_MOST_NUMBERS].tolist())) + "…" * (len(numbers) > _MOST_NUMBERS)
    parts = [f"{path[-1]}: {text}" if path and type(path[-1]) is str else text for path, text in shown.items()]
    return ", ".join(parts[:_MOST_FIELDS]) or None
