"""Where a fault's trail leads: to a field of a batch, to some rows of a variable, or to the length of a field."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....rules import Requirement
from ....trails import Codebase, Stack, first_outside_torch
from ..cuda.marks import is_real
from ..following import Elements, Hop, How, Region, Route, View, is_followable, routes_of
from ..following.kinds import Kind
from ..loaders import Batch, Feed, Path, numbers_of

_MOST_BAD, _MOST_USED = 1 << 22, 1 << 18
_FEWEST_TO_RECOGNISE = 4

Columns = np.ndarray | slice
"""The places within a row that an op is given."""
ALL = slice(None)
_SHIFTS = (ALL, slice(1, None), slice(None, -1))


class Field(NamedTuple):
    """A field of a batch, from which some of the bad values have come."""

    batch: Batch
    path: Path
    ids: np.ndarray
    """Which of the bad values."""
    places: np.ndarray
    """Where each was in the field."""
    values: Tensor
    """What each was there."""

    @property
    def tensor(self) -> Tensor:
        return self.batch.fields[self.path]

    @property
    def feed(self) -> Feed:
        assert self.batch.epoch.feed
        return self.batch.epoch.feed


class Length(NamedTuple):
    """An axis of a field, whose positions the op was given."""

    batch: Batch
    path: Path
    axis: int
    limit: int
    """The greatest length whose positions are all legal."""


class Rows(NamedTuple):
    """A variable of which the op was given some rows, as in a loop that slices its own batches."""

    name: str
    holder: Tensor | np.ndarray
    ids: np.ndarray
    places: np.ndarray
    values: Tensor

    @property
    def array(self) -> np.ndarray:
        array = numbers_of(self.holder)
        assert array is not None
        return array

    @property
    def rows(self) -> np.ndarray:
        return self.places // math.prod(self.holder.shape[1:])


class Arrival(NamedTuple):
    """A station of a route that lies in some holder."""

    elements: Elements
    places: np.ndarray
    hops: tuple[Hop, ...]
    """Those from there to the op."""

    @property
    def is_computed(self) -> bool:
        return any(hop.how is How.COMPUTED for hop in self.hops)


def arrival_in_field(route: Route, batches: Iterable[Batch]) -> tuple[Batch, Path, Arrival] | None:
    fields = [(batch, path, view) for batch in batches for path, view in batch.views.items()]
    for elements, hops in route.stations():
        for batch, path, view in fields:
            if elements.view.past is view.past and elements.view.version <= view.version:
                places = view.region.places(elements.addresses)
                if places.min() >= 0:
                    return batch, path, Arrival(elements, places, hops)
    return None


def arrivals_in(holder: Tensor | np.ndarray, route: Route) -> Iterator[Arrival]:
    """The stations of a route that lie in the memory of a tensor or an array, the nearest to the op first."""
    region = Region.in_memory(holder)
    for at, hop in enumerate(route.hops):
        storage = hop.elements.view.storage
        if region.may_hold(storage.data_ptr(), storage.data_ptr() + storage.nbytes() - 1):
            elements = hop.elements.behind(route.ids)
            places = region.places(elements.pointers)
            if places.min() >= 0 and holder.itemsize == elements.view.dtype.itemsize:
                yield Arrival(elements, places, route.hops[:at])


class Trace:
    """The bad values of one checked tensor, walked back."""

    def __init__(self, view: View, values: Tensor, requirement: Requirement, batches: Sequence[Batch]) -> None:
        self.view, self.values, self.requirement, self.batches = view, values, requirement, batches
        places = requirement.violations(values).reshape(-1).nonzero()[:, 0].numpy()
        self.bad = places[:: math.ceil(len(places) / _MOST_BAD) or 1]
        """The places of the bad values."""
        start = Elements.at(view, self.bad)
        self.routes = routes_of(start) if start and len(self.bad) else []

    @functools.cached_property
    def first_route(self) -> Route | None:
        """The route of the first bad value alone."""
        start = Elements.at(self.view, self.bad[:1]) if self.routes else None
        return routes_of(start)[0] if start else None

    @functools.cached_property
    def fields(self) -> list[Field]:
        found: dict[tuple[int, Path], tuple[Batch, list[Arrival]]] = {}
        for batch, path, arrival in filter(None, (arrival_in_field(route, self.batches) for route in self.routes)):
            found.setdefault((id(batch), path), (batch, []))[1].append(arrival)
        return [Field(batch, path, *_joined(arrivals)) for (_, path), (batch, arrivals) in found.items()]

    def rows(self, variables: Iterable[tuple[str, Tensor | np.ndarray]]) -> Rows | None:
        """The earliest variable that they were in, if it has more values than the op was given."""
        holders = [(name, one) for name, one in variables if _is_readable(one) and math.prod(one.shape) > self._size]
        reached = [
            (len(arrival.hops), math.prod(holder.shape), -order, name, holder)
            for order, (name, holder) in enumerate(holders)
            for route in self.routes[:1]
            for arrival in arrivals_in(holder, route)
        ]
        if not reached:
            return None
        *_, name, holder = max(reached, key=lambda one: one[:3])
        arrivals = [some[-1] for route in self.routes if (some := list(arrivals_in(holder, route)))]
        rows = Rows(name, holder, *_joined(arrivals))
        still_there = torch.from_numpy(np.array(rows.array[np.unravel_index(rows.places, rows.array.shape)]))
        is_unchanged = torch.allclose(still_there.double(), rows.values.double(), 0, 0, equal_nan=True)
        return rows if is_unchanged and len(holder) > 1 and not self._takes_every_row_of(holder) else None

    def lengths(self) -> Iterator[Length]:
        """Each recent batch with a field as long as these values, if they count up along their last axis."""
        values, high = self.values, self.requirement.high
        if values.is_floating_point() or not values.dim() or values.max() <= high:
            return
        rows = values.squeeze(-1) if values.dim() > 1 else values
        row = rows.reshape(-1, count := rows.shape[-1])[rows.argmax() // count]
        if count < _FEWEST_TO_RECOGNISE or not (row.diff() == 1).all():
            return
        for batch in self.batches:
            # A language model may be given all but the last token.
            places = (
                (path, axis)
                for length in (count, count + 1)
                for path, field in batch.fields.items()
                for axis in (1, 0)
                if field.dim() > 1 and (field.shape[axis], field.shape[1 - axis]) == (length, len(batch.indices))
            )
            if place := next(places, None):
                yield Length(batch, *place, batch.fields[place[0]].shape[place[1]] - int(row[-1] - high))

    def columns_of(self, source: Field | Rows, is_fixed: Callable[[Stack], bool]) -> Columns | None:
        """What the op is given of each row, if the code only moves that, and would take the same part of any row.

        `is_fixed` says whether a cut takes the same part each time.
        """
        places, cuts = [], set[Stack]()
        for route in self._routes_of_all:
            if arrival := self._unaltered_arrival(source, route):
                places.append(arrival.places)
                stations = (*(hop.elements for hop in arrival.hops), arrival.elements)
                cuts.update(stack for elements in stations for stack in elements.view.cuts)
            elif route.hops[-1].how is not How.FILLED_IN or not all(map(_only_arranges, route.hops)):
                return None
        shape = source.tensor.shape if isinstance(source, Field) else source.holder.shape
        width = math.prod(shape[1:])
        if self._size > _MOST_USED:
            return ALL if places and self._size == self.values.shape[0] * width else None
        used = np.unique(np.concatenate(places) % width) if places else np.arange(0)
        shifts = (shift for shift in _SHIFTS if np.array_equal(used, np.arange(width)[shift]))
        if (shift := next(shifts, None)) and (shift is ALL or width > 2):
            return shift
        return used if len(used) and all(map(is_fixed, cuts)) else None

    @property
    def _size(self) -> int:
        return self.view.region.size

    @functools.cached_property
    def _routes_of_all(self) -> list[Route]:
        start = Elements.at(self.view, np.arange(0, self._size, math.ceil(self._size / _MOST_USED)))
        return routes_of(start) if start else []

    def _takes_every_row_of(self, holder: Tensor | np.ndarray) -> bool:
        places = [arrival.places for route in self._routes_of_all for arrival in arrivals_in(holder, route)]
        return bool(places) and len(np.unique(np.concatenate(places) // math.prod(holder.shape[1:]))) == len(holder)

    def _unaltered_arrival(self, source: Field | Rows, route: Route) -> Arrival | None:
        if isinstance(source, Field):
            found = arrival_in_field(route, [source.batch])
            arrival = found[2] if found and found[1] == source.path else None
            return arrival if arrival and all(map(_only_arranges, arrival.hops)) else None
        arrivals = list(arrivals_in(source.holder, route))
        # Choosing rows by an index is how such a loop makes its batches. A mask may be there to leave bad ones out.
        is_unaltered = arrivals and all(_only_arranges(hop) or _takes_rows(hop) for hop in arrivals[-1].hops)
        return arrivals[-1] if is_unaltered else None


def _only_arranges(hop: Hop) -> bool:
    """Whether the op would treat every value in the same way. One in place may have been run for some values only."""
    write = hop.write
    if write is None or hop.how is How.COMPUTED:
        return False
    return write.kind in (Kind.COPY, Kind.ARRANGE) or (write.kind is Kind.FILL and not write.info.is_mutable)


def _takes_rows(hop: Hop) -> bool:
    write = hop.write
    if not (write and write.arguments and write.info.name in ("index", "index_select")):
        return False
    indices = write.arguments.get("indices") or [write.arguments["index"]]
    return all(one is not None and one.dtype not in (torch.bool, torch.uint8) for one in indices)


def _joined(arrivals: list[Arrival]) -> tuple[np.ndarray, np.ndarray, Tensor]:
    ids = np.concatenate([one.elements.ids for one in arrivals])
    order = np.argsort(ids)
    values = torch.cat([one.elements.values for one in arrivals])
    return ids[order], np.concatenate([one.places for one in arrivals])[order], values[torch.from_numpy(order)]


def _is_readable(holder: Tensor | np.ndarray) -> bool:
    if isinstance(holder, np.ndarray):
        return holder.ndim > 0 and holder.dtype.kind in "iuf"
    return holder.dim() > 0 and is_followable(holder) and is_real(holder)


def is_written_out(codebase: Codebase, cut: Stack) -> bool:
    """Whether a cut takes the same columns each time, as `x[:, 0]` does and `x[:, step]` does not."""
    spot = first_outside_torch(cut)
    code = spot and codebase.at(spot)
    statement = code.statement_at(spot.span) if spot and code else None
    for node in ast.walk(statement) if spot and statement else ():
        if isinstance(node, ast.Subscript) and spot and (node.end_lineno, node.end_col_offset) == spot.span[1::2]:
            columns = node.slice.elts[1:] if isinstance(node.slice, ast.Tuple) else []
            return not any(isinstance(part, ast.Name) for column in columns for part in ast.walk(column))
    return False
