"""Where a fault's values came from: a field of a batch, the length of one, or some rows of a variable."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....advice import Evidence
from ....advice.evidence import same_values
from ....advice.names import instances
from ....rules import Requirement
from ..checking.placeholders import is_real
from . import lineage
from .batches import RECENT, Batch
from .feeds import Path, numbers_of

_FEWEST_TO_RECOGNISE, _LONGEST_SEARCHED = 4, 50_000_000


class Field(NamedTuple):
    """A field of a batch, whose very values the op was given."""

    batch: Batch
    path: Path
    bad: list[int]
    """The row-major place in the field of each bad value."""
    columns: np.ndarray | None
    """The places within a row that the op was given, if not all."""
    is_unaltered: bool
    """Whether the cell has only moved them. If not, it may deal with values that other samples have."""

    @property
    def tensor(self) -> Tensor:
        return self.batch.fields[self.path]


class Length(NamedTuple):
    """An axis of a field, whose positions the op was given."""

    batch: Batch
    path: Path
    axis: int
    limit: int
    """The greatest length whose positions are all legal."""


class Rows(NamedTuple):
    """Some rows of a variable that the op was given, as in a loop that slices its own batches."""

    name: str
    values: np.ndarray
    bad: list[int]
    """The row of each bad value."""
    columns: np.ndarray | None
    is_unaltered: bool


def field_behind(values: Tensor, requirement: Requirement) -> Field | None:
    """One that they were copied from; or else one with the same values, or nearly so, as shifted labels have.

    The oldest batch comes first, since equal values would have failed there first.
    """
    is_bad, computation = requirement.violations(values).reshape(-1), lineage.computation_of(values)
    fields = [(batch, path, one) for batch in RECENT for path, one in batch.fields.items() if _is_readable(one)]
    for ancestor in lineage.ancestors(values):
        computation = object() if ancestor.was_selected_from else computation  # other rows may have been left out
        for batch, path, field in fields:
            places = lineage.places_in(field, ancestor)
            if places is not None and same_values(field.take(places), values):
                is_unaltered = computation is batch.computations[path]
                return Field(batch, path, places[is_bad].tolist(), _columns(places, field), is_unaltered)
    bad = values.reshape(-1)[is_bad]
    for is_whole in (True, False):
        for batch, path, field in fields:
            flat = field.detach().reshape(-1)
            is_alike = (
                len(flat) == values.numel() and same_values(flat, values)
                if is_whole
                else len(flat) <= 2 * values.numel()
            )
            if is_alike and flat.is_floating_point() == values.is_floating_point():
                places = requirement.violations(flat).nonzero()[:, 0]
                if len(places) == len(bad) and same_values(flat[places], bad):
                    return Field(batch, path, places.tolist(), None, computation is batch.computations[path])
    return None


def lengths_behind(values: Tensor, requirement: Requirement) -> Iterator[Length]:
    """Each recent batch with a field as long as these values, if they count up along their last axis."""
    if values.is_floating_point() or not values.dim() or values.max() <= requirement.high:
        return
    rows = values.squeeze(-1) if values.dim() > 1 else values
    row = rows.reshape(-1, count := rows.shape[-1])[rows.argmax() // count]
    if count < _FEWEST_TO_RECOGNISE or not (row.diff() == 1).all():
        return
    for batch in RECENT:
        # A language model may be given all but the last token.
        places = (
            (path, axis)
            for length in (count, count + 1)
            for path, field in batch.fields.items()
            for axis in (1, 0)
            if field.dim() > 1 and (field.shape[axis], field.shape[1 - axis]) == (length, len(batch.indices))
        )
        if place := next(places, None):
            yield Length(batch, *place, batch.fields[place[0]].shape[place[1]] - int(row[-1] - requirement.high))


def rows_behind(evidence: Evidence, values: Tensor, requirement: Requirement) -> Rows | None:
    """The earliest variable that they were copied from, if it has more rows than were taken."""
    is_bad, found = requirement.violations(values).reshape(-1), None
    variables = [(name, one) for name, one in instances(evidence.namespace, Tensor) if _is_readable(one) and one.dim()]
    for ancestor in lineage.ancestors(values):
        if ancestor.storage is None and ancestor.was_selected_from:
            return None  # as after `y = y[order]`, whose rows are not those of the user's `y`
        for name, holder in sorted(variables, key=lambda variable: -variable[1].numel()):
            places = lineage.places_in(holder, ancestor)
            if places is not None and holder.numel() > values.numel() and same_values(holder.take(places), values):
                rows = places // holder[0].numel()
                if len(rows.unique()) < len(holder) and (array := numbers_of(holder)) is not None:
                    is_unaltered = lineage.computation_of(values) is lineage.computation_of(holder)
                    found = Rows(name, array, rows[is_bad].tolist(), _columns(places, holder), is_unaltered)
                    break
    return found or _run_of_an_array(evidence, values, is_bad)


def _run_of_an_array(evidence: Evidence, values: Tensor, is_bad: Tensor) -> Rows | None:
    """The rows of a NumPy array that these values are.

    No op shows where a NumPy slice came from. It is known if just one array that the code names has those rows.
    """
    wanted, found = numbers_of(values), dict[int, Rows]()
    if wanted is None or wanted.size < _FEWEST_TO_RECOGNISE or evidence.site.line is None:
        return None
    first = int(is_bad.byte().argmax())
    for name, array in instances(evidence.namespace, np.ndarray, depth=0):
        is_alike = array.ndim == wanted.ndim and array.shape[1:] == wanted.shape[1:] and array.dtype.kind in "iuf"
        if is_alike and wanted.size < array.size <= _LONGEST_SEARCHED and re.search(rf"\b{name}\[", evidence.source):
            row, column = divmod(first, wanted[0].size)
            starts = np.flatnonzero(array.reshape(len(array), -1)[row:, column] == wanted.flat[first])[:10_000]
            for start in starts.tolist():
                if np.array_equal(array[start : start + len(wanted)], wanted):
                    rows = start + is_bad.nonzero()[:, 0] // wanted[0].size
                    found.setdefault(
                        id(array), Rows(name, array, rows.tolist(), None, lineage.computation_of(values) is None)
                    )
                    break
    return next(iter(found.values())) if len(found) == 1 else None


def _is_readable(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_meta and is_real(tensor)


def _columns(places: Tensor, holder: Tensor) -> np.ndarray | None:
    width = holder.shape[1:].numel()
    used = (places % width).unique()
    return None if len(used) == width else used.numpy()
