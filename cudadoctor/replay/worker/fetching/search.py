"""Fetches one recent batch after another, until one is seen to hold the value."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

import numpy as np
import torch

from ....advice.names import instances
from ....batches import Lead, notes
from ....report import BadSample, Finding
from ....rules.pieces import ravel
from ...fetching import Fetched
from ...job import Shortcut
from ..census import Field, Namer, Trace
from ..census.picturing import fields_of, with_limit_marked, with_values_marked
from ..census.verifying import length_of, samples_behind
from ..following import View
from ..loaders import Batch, Epoch, Path, Sample, leaves_of, numbers_of
from ..surveying.labels import Labels, Place, users_frames, variables_of
from .matching import Given, Likeness, is_value, match
from .recent import Candidate, candidates

_NEAR = 1  # accelerate and Lightning fetch one batch ahead
_FEWEST_TO_BE_UNIQUE, _FEWEST_ROWS, _SECONDS_A_BATCH = 8, 4, 0.2
_MOST_CANDIDATES = 8
_FEWEST_FOR_A_SHORTCUT = 200


class _Hit(NamedTuple):
    """A sample that holds the value."""

    likeness: Likeness
    batch: Candidate
    sample: Sample
    path: Path
    count: int  # type: ignore[assignment]
    limit: int | None = None
    """The greatest legal length, if the sample is too long."""


class Search:
    """The search for one finding's sample."""

    def __init__(self, finding: Finding, lead: Lead, frames: Sequence[FrameType]) -> None:
        assert finding.shape is not None and finding.position is not None and finding.value is not None
        self._finding, self._lead = finding, lead
        self._hits: list[_Hit] = []
        self._frames = users_frames(frames, lead.program)
        self._scopes = [lead.program.namespace, *map(variables_of, self._frames)]
        values = numbers_of(lead.values)
        self._given = Given(
            lead.requirement,
            math.prod(finding.shape),
            ravel(finding.position, finding.shape),
            float(finding.value),
            None if values is None else values.reshape(-1),
            finding.bad_values,
        )

    def run(self) -> None:
        """Goes on until it is certain, or has no batch left. A dataset may never return."""
        for batch in candidates(self._lead, self._scopes):
            same = next((hit.batch for hit in self._hits if hit.likeness is Likeness.SAME), None)
            if same and (self._given.size >= _FEWEST_TO_BE_UNIQUE or batch.distance > same.distance + _NEAR):
                return
            with contextlib.suppress(Exception):  # the dataset's own, or from a tensor on the GPU
                found = self._hits_in(batch)
                self._hits += [hit for hit in found if hit.likeness is Likeness.SAME or batch.distance <= _NEAR]

    def result(self) -> Fetched:
        """What it has found so far."""
        hits = list(self._hits)
        if same_hits := [hit for hit in hits if hit.likeness is Likeness.SAME]:
            # Had an earlier batch had it, that one would have failed.
            hit = min((one for one in same_hits if one.batch.source is same_hits[0].batch.source), key=_number)
            return Fetched([vars(self._named(hit, has_picture=True))], self._shortcut_to(hit.batch))
        distinct = {(id(hit.batch.feed.dataset), hit.sample.index): hit for hit in sorted(hits, key=_number)}
        chosen = list(distinct.values())[:_MOST_CANDIDATES]
        return Fetched([vars(self._named(hit, has_picture=len(chosen) == 1)) for hit in chosen])

    def _hits_in(self, batch: Candidate) -> Iterator[_Hit]:
        samples, known_rows = self._fetch(batch)
        fields = batch.feed.batch_of(samples) if samples else {}
        for path, tensor in fields.items():
            field = numbers_of(tensor)
            found = None if field is None else match(field, known_rows, self._given)
            if found and (sample := self._owner(batch, samples, fields, path, found.place)):
                own = numbers_of(batch.feed.batch_of([sample])[path])
                yield _Hit(found.likeness, batch, sample, path, int(is_value(own, self._given.value).sum()))  # type: ignore[arg-type]
        if fields and not batch.feed.stacks:
            yield from self._too_long(batch, samples, fields)

    def _fetch(self, batch: Candidate) -> tuple[list[Sample], np.ndarray | None]:
        """A batch's samples. Where rows are samples, it fetches only as many as there is time for, and says which."""
        feed, indices = batch.feed, batch.indices
        if not feed.stacks:
            return feed.samples(indices), None
        size, place, count = self._given.size, self._given.place, len(indices)
        likely = {place * count // size, place % count}
        fetched = {row: feed.samples([indices[row]])[0] for row in likely}
        if batch.distance > _NEAR and not any(map(self._may_hold_it, fetched.values())):
            return [], None
        began = time.monotonic()
        for row in (row for row in range(count) if row not in likely):
            is_enough = len(fetched) >= _FEWEST_ROWS and time.monotonic() - began > _SECONDS_A_BATCH
            if not is_enough:
                fetched[row] = feed.samples([indices[row]])[0]
        blank = fetched[min(likely)]._replace(index=None)
        return [fetched.get(row, blank) for row in range(count)], np.isin(np.arange(count), list(fetched))

    def _may_hold_it(self, sample: Sample) -> bool:
        arrays = (numbers_of(leaf) for _, leaf in leaves_of(sample.data))
        return any(array is not None and is_value(array, self._given.value).any() for array in arrays)

    def _owner(
        self, batch: Candidate, samples: list[Sample], fields: dict[Path, torch.Tensor], path: Path, place: int
    ) -> Sample | None:
        tensor = fields[path]
        if batch.feed.stacks:
            sample = samples[place // tensor[0].numel()] if tensor.shape[:1] == (len(samples),) else None
            return sample if sample and sample.index is not None else None
        field = Field(
            _as_in_a_replay(batch, fields), path, np.arange(1), np.array([place]), tensor.reshape(-1)[[place]]
        )
        return next(iter(samples_behind(field, samples)), None)

    def _too_long(self, batch: Candidate, samples: list[Sample], fields: dict[Path, torch.Tensor]) -> Iterator[_Hit]:
        """The longest sample, if the op was given the positions of a field of just that length."""
        if (values := self._lead.values) is None:
            return
        trace = Trace(View.of(values), values, self._lead.requirement, [_as_in_a_replay(batch, fields)])
        for source in trace.lengths():
            length, sample = max(((length_of(one, source), one) for one in samples), key=lambda one: one[0])
            if length > source.limit:
                yield _Hit(Likeness.SAME, batch, sample, source.path, length - source.limit, source.limit)

    def _named(self, hit: _Hit, has_picture: bool) -> BadSample:
        feed, index, program = hit.batch.feed, hit.sample.index, self._lead.program
        namer = Namer(list(instances(program.namespace, object, depth=3)), feed, hit.path)
        labels = Labels(feed, self._frames, program)
        if found := namer.place(index):  # a variable that a loop assigns still has its value of that moment
            place = Place(found[0].name.removesuffix(".iloc"), found[1], namer.expression(index))
        else:
            place = labels.place(index, hit.path) or Place(labels.dataset(), index, None)
        position = place.index if type(place.index) is int else repr(place.index)
        assert self._finding.value is not None
        values, about = [self._finding.value], namer.about(hit.sample)
        sample = BadSample(place.expression, place.dataset, position, values, hit.count, about, labels.dataset())
        if has_picture and hit.limit is not None:
            sample.picture = with_limit_marked(fields_of(hit.sample, feed), hit.limit, namer.tokenizer)
        elif has_picture:
            marked = [*values, *self._finding.bad_values]
            sample.picture = with_values_marked(fields_of(hit.sample, feed), hit.path, marked, namer.tokenizer)
        return sample

    def _shortcut_to(self, batch: Candidate) -> Shortcut | None:
        """The way to a batch that a replay would take long to come to."""
        indices = batch.indices
        is_far = notes.count_until(self._lead.moment) >= _FEWEST_FOR_A_SHORTCUT
        if not (is_far and all(type(one) is int for one in indices)):
            return None
        others = (one for one in self._lead.sources if one.dataset.id != batch.source.dataset.id)
        passed = [one.asked for one in others if one.is_used_up and one.epoch]
        return Shortcut(len(batch.feed.dataset), indices, batch.number, batch.source.epoch, passed)


def _number(hit: _Hit) -> int:
    return hit.batch.number


def _as_in_a_replay(batch: Candidate, fields: dict[Path, torch.Tensor]) -> Batch:
    epoch = Epoch(batch.feed.dataset, batch.feed, None, None)
    return Batch(batch.number, epoch, batch.indices, fields, {}, (), 0)
