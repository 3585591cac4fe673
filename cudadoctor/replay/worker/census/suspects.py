"""The samples of the batch that failed which are seen to hold a value that became a bad one."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ....advice import Evidence
from ....advice.names import instances
from ....own_errors import harmless
from ....report import Number, Picture, plain_number
from ..cuda import marks
from ..following import How
from ..following.story import is_a_constant
from ..loaders import Batch, Epoch, Feed, Sample, as_in_a_loader
from .counting import Bad
from .datasets import Concatenation, Table, Tensors, adapter_for, unwrapped
from .naming import Namer
from .picturing import fields_of, with_limit_marked, with_values_marked
from .records import records_behind
from .rereading import Rereading
from .sources import Columns, Field, Length, Rows, Trace, is_written_out
from .verifying import Checker, holds_it_again, length_of, samples_behind

_MOST_DECODED = 200
_MOST_VERIFIED = 20_000
_NOBODY, _UNKNOWN = -1, -2

NameCheck = Callable[[str, Number], bool]
"""Whether an expression gives the user a sample like the replay's, which has this value."""


class Suspects:
    """One fault, with the batch and the samples that it came from."""

    def __init__(self, evidence: Evidence, trace: Trace, is_true_name: NameCheck) -> None:
        self.evidence, self.trace = evidence, trace
        self.source: Field | Length | Rows | None = None
        self.owners: dict[int, Bad] = {}
        """By the number of a bad value, for the first of them."""
        self.found: dict[Any, Bad] = {}
        self.may_name = True
        self._abouts: dict[Any, str | None] = {}
        with harmless():
            self.source = next(iter(trace.fields), None) or next(trace.lengths(), None) or trace.rows(self._holders())
            self._find_owners()
            if (first := next(iter(self.found.values()), None)) and (name := self.row(first).get("sample")):
                with self.reading():
                    self.may_name = is_true_name(name, self._own_value(first))

    @property
    def batch(self) -> Batch | None:
        return self.source.batch if isinstance(self.source, (Field, Length)) else None

    @property
    def column(self) -> torch.Tensor | np.ndarray | None:
        """The tensor that is this very field of all the data, if there is one."""
        source = self.source
        if isinstance(source, Rows):
            return source.holder
        if not (isinstance(source, Field) and source.batch.indices):
            return None
        datasets = [adapter_for(dataset) for dataset, _ in unwrapped(source.feed.dataset, source.batch.indices[0])]
        is_one_dataset = not any(isinstance(one, Concatenation) for one in datasets)
        innermost = datasets[-1]
        return (
            innermost.tensor_of(source.feed, source.path) if isinstance(innermost, Tensors) and is_one_dataset else None
        )

    @functools.cached_property
    def columns(self) -> Columns | None:
        """What the op is given of each sample's field, if the code only moves that, and it can be read again."""
        source = self.source
        if not (isinstance(source, Rows) or (isinstance(source, Field) and source.batch.indices)):
            return None
        return self.trace.columns_of(source, functools.partial(is_written_out, self.evidence.codebase))

    def behind(self, trace: Trace, is_ours: Callable[[Epoch], bool]) -> list[Bad]:
        """The samples behind another fault of the same loop."""
        found = [bad for one in trace.fields if is_ours(one.batch.epoch) for bad in self.in_field(one, trace) if bad]
        lengths = () if trace.fields else (one for one in trace.lengths() if is_ours(one.batch.epoch))
        found += [bad for one in lengths if one.batch.indices for bad in self.too_long(one, trace)]
        return list({bad.index: bad for bad in found}.values())

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """A context in which to run the dataset's code."""
        fields = self.batch.fields.values() if self.batch else ()
        return as_in_a_loader(uses_gpu=any(marks.of(one).gpu for one in fields))

    def in_field(self, field: Field, trace: Trace) -> list[Bad | None]:
        """The sample behind each bad value that has come from a field."""
        values = trace.values.reshape(-1)[trace.bad[field.ids]]
        if not field.batch.indices:
            return records_behind(field, values)
        with self.reading():
            samples, owners = self._owners(field)
            found: dict[int, Bad] = {}
            for owner in np.unique(owners[owners >= 0]).tolist():
                own = values[torch.from_numpy(owners == owner)]
                distinct = dict.fromkeys(map(plain_number, own.unique().tolist()))
                found[owner] = Bad(samples[owner].index, list(distinct), self.about(samples[owner]), len(own))
        return list(map(found.get, owners.tolist()))

    def too_long(self, source: Length, trace: Trace) -> list[Bad]:
        assert source.batch.epoch.feed
        offset = int(trace.requirement.high) - source.limit  # from a sample's length to its last position
        with self.reading():
            lengths = [(one, length_of(one, source)) for one in source.batch.epoch.feed.samples(source.batch.indices)]
            long = [(one, own) for one, own in lengths if own > source.limit]
            return [Bad(one.index, [own + offset], self.about(one), own - source.limit) for one, own in long]

    def about(self, sample: Sample) -> str | None:
        with harmless():
            return self._namer.about(sample)
        return None

    def about_bad(self, bad: Bad) -> str | None:
        if bad.about or not (self.batch and self.batch.indices):
            return bad.about
        if bad.index not in self._abouts:
            self._abouts[bad.index] = self._about_in_table(bad.index)
        return self._abouts[bad.index]

    def picture_of(self, bad: Bad) -> Picture | None:
        """It loads the sample once more."""
        source = self.source
        if isinstance(source, Rows):
            return with_values_marked({(): source.array[bad.index]}, (), self._stored_values(bad, source), None)
        if not (source and source.batch.indices):
            return None
        with self.reading():
            fields = {}
            with contextlib.suppress(Exception):  # the dataset's own
                fields = fields_of(self._feed.samples([bad.index])[0], self._feed)
            if isinstance(source, Length):
                return with_limit_marked(fields, source.limit, self._namer.tokenizer)
            return with_values_marked(fields, source.path, self._stored_values(bad, source), self._namer.tokenizer)

    def name_of(self, index: Any) -> str | None:
        if not self.may_name or (self.batch and not self.batch.indices):
            return None
        return f"{self.source.name}[{index}]" if isinstance(self.source, Rows) else self._namer.expression(index)

    def row(self, bad: Bad) -> dict[str, Any]:
        """A row for the table. It has no position, since that would be in a batch which never ran."""
        names = {"sample": self.name_of(bad.index), "about": self.about_bad(bad)}
        return {"position": None, "value": bad.values[0]} | {key: name for key, name in names.items() if name}

    def name_elements(self, elements: list[dict[str, Any]]) -> None:
        """Adds its batch and its sample to each row of a finding's table."""
        row_of = functools.cache(lambda index: self.row(self.found[index]))
        for number, element in enumerate(elements):
            if self.batch and self.batch.number:
                element["batch"] = self.batch.number
            if bad := self.owners.get(number):
                element |= row_of(bad.index) | element

    @property
    def _feed(self) -> Feed:
        assert self.batch and self.batch.epoch.feed
        return self.batch.epoch.feed

    @functools.cached_property
    def _namer(self) -> Namer:
        assert isinstance(self.source, (Field, Length))
        return Namer(list(instances(self.evidence.namespace, object, depth=3)), self._feed, self.source.path)

    def _holders(self) -> list[tuple[str, Any]]:
        namespace = self.evidence.namespace
        return [*instances(namespace, torch.Tensor), *instances(namespace, np.ndarray)]

    def _find_owners(self) -> None:
        source, trace = self.source, self.trace
        pairs: list[tuple[int, Bad | None]] = []
        if isinstance(source, Rows):
            values = map(plain_number, trace.values.reshape(-1)[trace.bad[source.ids]].tolist())
            in_rows = collections.defaultdict(list)
            for row, value in zip(source.rows.tolist(), values):
                in_rows[row].append(value)
            rows = {row: Bad(row, list(dict.fromkeys(own)), None, len(own)) for row, own in in_rows.items()}
            pairs = [(id_, rows[row]) for id_, row in zip(source.ids.tolist(), source.rows.tolist())]
        elif isinstance(source, Field):
            for field in (one for one in trace.fields if one.batch.epoch is source.batch.epoch):
                pairs += zip(field.ids.tolist(), self.in_field(field, trace))
        elif source and source.batch.indices:  # the longest sample has every one of the bad positions
            longest = max(self.too_long(source, trace), key=lambda bad: bad.values, default=None)
            pairs = [(number, longest) for number in range(len(trace.bad))]
        shown = max(len(self.evidence.finding.elements), 1)
        self.owners = {number: bad for number, bad in pairs if bad and number < shown}
        self.found = {bad.index: bad for _, bad in pairs if bad}

    def _stored_values(self, bad: Bad, source: Field | Rows) -> list[Number]:
        """A sample's bad values as it holds them. If the code alters them, only the first batch's are known."""
        given = self.trace.values.reshape(-1)[self.trace.bad[source.ids]]
        stored, given_values = ({*map(plain_number, one.unique().tolist())} for one in (source.values, given))
        return bad.values if stored == given_values else list(stored)

    def _own_value(self, bad: Bad) -> Number:
        """What a sample holds in the place of its first bad value."""
        number = next((number for number, owner in self.owners.items() if owner.index == bad.index), -1)
        if isinstance(self.source, (Field, Rows)) and number in self.source.ids:
            return plain_number(self.source.values[int(np.searchsorted(self.source.ids, number))].item())
        return bad.values[0]

    def _owners(self, field: Field) -> tuple[list[Sample], np.ndarray]:
        """The batch's samples, and which of them each of the field's values has come from."""
        feed, indices = field.feed, field.batch.indices
        if feed.stacks and field.tensor.shape[:1] == (len(indices),):
            return self._stacked(field)
        again = Rereading(feed, indices)
        owners = np.full(len(field.places), _UNKNOWN)
        is_alike = again.fields.keys() == field.batch.fields.keys()
        for route in again.routes(field.path, field.places, field.values) if is_alike else ():
            found = again.sample_on(route)
            if found and not found[1].is_computed:  # collate may add an offset, which is no fault of the sample's
                owners[route.ids] = next(at for at, one in enumerate(again.samples) if one is found[0])
            elif not found and is_a_constant(route.hops) and all(hop.how is not How.COMPUTED for hop in route.hops):
                owners[route.ids] = _NOBODY
        if len(unknown := np.flatnonzero(owners == _UNKNOWN)[:_MOST_VERIFIED]):
            rest = field._replace(places=field.places[unknown], values=field.values[torch.from_numpy(unknown)])
            numbers = {id(sample): at for at, sample in enumerate(again.samples)}
            for at, sample in zip(unknown, samples_behind(rest, again.samples)):
                owners[at] = numbers.get(id(sample), _NOBODY)
        return again.samples, owners

    def _stacked(self, field: Field) -> tuple[list[Sample], np.ndarray]:
        """Row k is sample k's, but it is named only if it has such a value again."""
        samples = [Sample(index, None) for index in field.batch.indices]
        owners = field.places // field.tensor.shape[1:].numel()
        checker = Checker.like(field)
        for row in np.unique(owners).tolist():
            with harmless():
                if not holds_it_again(samples[row].index, field.feed, field.path, checker):
                    owners[owners == row] = _NOBODY
                samples[row] = next(iter(field.feed.samples([samples[row].index])), samples[row])
        return samples, owners

    def _about_in_table(self, index: int) -> str | None:
        """The text of a row in a table that was read by its column. Only the first rows get their tokens decoded."""
        if not Table.fits(self._feed.dataset):
            return None
        about = self.about(Sample(index, None))
        return about or (self.about(*self._feed.samples([index])) if len(self._abouts) < _MOST_DECODED else None)
