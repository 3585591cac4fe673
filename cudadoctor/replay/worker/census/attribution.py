"""Traces one fault to its batch, and names the samples there that are seen to hold a bad value."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch.utils.data import ConcatDataset, TensorDataset

from ....advice import Evidence
from ....advice.names import instances
from ....own_errors import harmless
from ....report import plain_number
from ....rules import Requirement
from ..cuda import marks
from ..current import PASS
from . import sources
from .batches import RECENT, Batch
from .feeds import Feed, Sample, as_in_a_loader, unwrapped
from .naming import Namer, is_table
from .readers import Bad
from .sources import Field, Length, Rows
from .verifying import Checker, length_of, samples_behind

_MOST_DECODED, _LARGEST = 200, 1 << 26


class Attribution:
    """One fault, with the batch and the samples that it came from."""

    def __init__(self, evidence: Evidence) -> None:
        """It fills in the evidence's finding."""
        values, requirement, finding = evidence.values, evidence.requirement, evidence.finding
        assert values is not None and requirement
        self.evidence, self.values, self.requirement = evidence, values, requirement
        self.source: Field | Length | Rows | None = None
        self.shown: set[Any] = set()
        """The indices of the samples that the finding's own rows name."""
        self._decoded = 0
        if not finding.message and values.numel() <= _LARGEST:
            with harmless():
                self.source = (
                    sources.field_behind(values, requirement)
                    or next(sources.lengths_behind(values, requirement), None)
                    or sources.rows_behind(evidence, values, requirement)
                )
                self._name_elements(finding.elements)
        if isinstance(self.source, (Field, Length)):
            finding.batch, finding.epoch = self.batch.number, self.batch.epoch.number
        elif not RECENT and PASS.steps:
            is_in_backward = torch._C._current_autograd_node() is not None  # whose step has been counted
            finding.batch = PASS.steps if is_in_backward else PASS.steps + 1
        finding.sample = finding.elements[0].get("sample") if finding.elements else None

    @property
    def batch(self) -> Batch:
        assert isinstance(self.source, (Field, Length))
        return self.source.batch

    @property
    def column(self) -> str | None:
        """The notebook's tensor that is this very field of all the data, if there is one."""
        source, whole = self.source, None
        if isinstance(source, Rows) and source.columns is None:
            whole = self.evidence.namespace.get(source.name)
        elif isinstance(source, Field) and source.columns is None and self._feed.stacks:
            *_, (dataset, _) = unwrapped(self._feed.dataset, source.batch.indices[0])
            is_plain = type(dataset) is TensorDataset and not isinstance(self._feed.dataset, ConcatDataset)
            whole = dataset.tensors[source.path[0]] if is_plain else None
        return next(
            (name for name, one in instances(self.evidence.namespace, torch.Tensor, depth=0) if one is whole), None
        )

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """A context in which to run the dataset's code."""
        return as_in_a_loader(uses_gpu=any(marks.of(one).gpu for one in self.batch.fields.values()))

    def bad_samples(self, source: Field | Length, requirement: Requirement) -> list[Bad]:
        if isinstance(source, Field):
            return [bad for bad in self._owners(source, requirement) if bad]
        offset = int(requirement.high) - source.limit  # from a sample's length to its last position
        with self.reading():
            lengths = [(one, length_of(one, source)) for one in self._feed.samples(source.batch.indices)]
            return [
                Bad(one.index, [length + offset], self.about(one)) for one, length in lengths if length > source.limit
            ]

    def about(self, sample: Sample) -> str | None:
        with harmless():
            return self._namer.about(sample)
        return None

    def row(self, bad: Bad) -> dict[str, Any]:
        """A row for the table. It has no position, since that would be in a batch which never ran."""
        if isinstance(self.source, Rows):
            names = {"sample": f"{self.source.name}[{bad.index}]"}
        else:
            names = {"sample": self._namer.expression(bad.index), "about": bad.about or self._about_in_table(bad.index)}  # type: ignore[dict-item]
        return {"position": None, "value": bad.values[0]} | {key: name for key, name in names.items() if name}

    @property
    def _feed(self) -> Feed:
        assert self.batch.epoch.feed
        return self.batch.epoch.feed

    @functools.cached_property
    def _namer(self) -> Namer:
        assert isinstance(self.source, (Field, Length))
        return Namer(self.evidence.namespace, self._feed, self.source.path)

    def _name_elements(self, elements: list[dict[str, Any]]) -> None:
        source, owners = self.source, list[Bad | None]()
        if isinstance(source, Rows):
            owners = [Bad(row, [0]) for row in source.bad[: len(elements)]]
        elif source:
            for element in elements:
                element["batch"] = source.batch.number
            if source.batch.indices and isinstance(source, Field):
                owners = self._owners(source, self.requirement)
            elif source.batch.indices:  # the longest sample has every one of the bad positions
                longest = max(self.bad_samples(source, self.requirement), key=lambda bad: bad.values, default=None)
                owners = [longest] * len(elements)
        rows: dict[Any, dict[str, Any]] = {}
        for element, bad in zip(elements, owners):
            if bad:
                rows[bad.index] = rows.get(bad.index) or self.row(bad)
                element |= rows[bad.index] | element
        self.shown = set(rows)

    def _owners(self, field: Field, requirement: Requirement) -> list[Bad | None]:
        """The sample that holds each bad value."""
        values = map(plain_number, field.tensor.detach().reshape(-1)[field.bad].tolist())
        samples, found = [Sample(index, None) for index in field.batch.indices], dict[Any, Bad]()
        with self.reading():
            with harmless() if self._feed.stacks else contextlib.nullcontext():  # stacked rows need no second look
                samples = self._feed.samples(field.batch.indices)
            owners = samples_behind(field, samples, Checker(requirement, field.tensor.shape[1:], field.columns))
            for owner, value in zip(owners, values):
                if owner and owner.index not in found:
                    found[owner.index] = Bad(owner.index, [], self.about(owner))
                if owner and value not in found[owner.index].values:
                    found[owner.index].values.append(value)
        return [found[owner.index] if owner else None for owner in owners]

    def _about_in_table(self, index: int) -> str | None:
        """The text of a row in a table that was read by its column. Only the first rows get their tokens decoded."""
        if not is_table(self._feed.dataset):
            return None
        about, self._decoded = self.about(Sample(index, None)), self._decoded + 1
        return about or (self.about(*self._feed.samples([index])) if self._decoded <= _MOST_DECODED else None)
