"""The samples behind each fault of one loop."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

from torch import Tensor

from ....advice import Evidence
from ....own_errors import harmless
from ....program import Program
from ....report import BadSample, Census, Finding
from ....rules import Requirement
from ....rules.sites import Site
from ..census import Bad, Counter, Field, Length, Reading, Rows, Suspects, Terms, Trace, by_reading
from ..following import View
from ..loaders import Ticket
from ..pristine import is_true_name
from .labels import Labels, Place
from .splits import Split
from .steps import Step

_MOST_PICTURES, _SECONDS_FOR_PICTURES = 30, 2.0
_COST_OF_NO_PICTURE = 10  # so that data which has none is soon left alone


class Breach(NamedTuple):
    """A bad value that an op was given in a real step."""

    route: Hashable
    values: Tensor
    requirement: Requirement
    view: View | None
    tickets: tuple[Ticket, ...]
    has_fixed_range: bool
    """Whether every call by that route has had the same range."""


class Culprits:
    """Adds bad samples to a split. Use it with torch's modes off."""

    def __init__(self, split: Split, labels: Labels | None, program: Program, on_news: Callable[[], None]) -> None:
        self.suspects: Suspects | None = None
        self.has_lost_a_value = False
        self.read_routes: set[Hashable] = set()
        """The checks whose field has been read for the whole dataset, as a column."""
        self.split, self._labels, self._program, self._on_news = split, labels, program, on_news
        self._census: tuple[Hashable, Counter] | None = None
        self._pictures_left = _MOST_PICTURES
        self._seconds_for_pictures = _SECONDS_FOR_PICTURES

    def add_batch(self, route: Hashable, trace: Trace, is_ours: Callable[[Any], bool]) -> bool:
        """Adds the samples behind the bad values of one step, and says whether there were any."""
        found: list[Bad] = []
        with harmless():
            if not (self.suspects and self.suspects.source):
                self.suspects = suspects_of(trace, self._program)
            found = self.suspects.behind(trace, is_ours)
        self.add(found)
        if self._census and self._census[0] == route:
            self._census[1].add(Reading(0, found, {}))
            self.has_lost_a_value |= not found
        return bool(found)

    def add(self, found: list[Bad]) -> None:
        for bad in found:
            self.split.add_bad(bad.index, self._sample_of(bad))

    def read_column(self, breach: Breach, suspects: Suspects, shown: set[Any], terms: Terms) -> Counter | None:
        """Takes the census of a field that reaches its op unaltered. It gives None for any other."""
        split, before = self.split, set(self.split.bad)
        self.suspects = self.suspects or suspects

        def note(census: Census, reading: Reading) -> None:
            self.add(reading.bad)
            split.checked_by_column = max(split.checked_by_column, census.checked)
            self._on_news()

        counter, source = None, suspects.source
        step = cast(Step, source.batch.ticket) if isinstance(source, Field) else None
        with harmless():
            if breach.has_fixed_range and not (step and isinstance(source, Field) and step.may_pass_over(source.path)):
                counter = by_reading(suspects, shown, terms._replace(note=note))
        if counter and step and not counter.census.is_random and step.came_after(split.bad.keys() - before):
            counter = None  # the code has some way to deal with those
        if not counter:  # whatever has been read cannot be trusted
            split.checked_by_column = 0
            for index in split.bad.keys() - before:
                split.withdraw(index)
        elif counter.census.is_complete:
            split.unreadable = counter.census.unreadable
            self.read_routes.add(breach.route)
        return counter

    def begin_census(self, route: Hashable, shown: set[Any], terms: Terms) -> None:
        """Has the finding's census follow the loop."""
        assert self.suspects
        source = self.suspects.source
        census = Census(self.split.samples or 0, longest_allowed=source.limit if isinstance(source, Length) else None)
        self._census = route, Counter(census, self.suspects.row, shown, terms)
        self._census[1].add(Reading(0, list(self.suspects.found.values()), {}))

    def send_census(self, checked: int, is_read: bool) -> None:
        if self._census:
            census = self._census[1].census
            census.checked, census.samples = checked, self.split.samples or checked
            census.unreadable = self.split.unreadable
            census.is_complete = is_read and self.split.samples is not None and not self.has_lost_a_value
            self._census[1].send()

    def place_of(self, index: Any, suspects: Suspects) -> Place:
        source = suspects.source
        assert source
        if isinstance(source, Rows):
            place = Place(source.name, index, f"{source.name}[{index}]")
        elif source.batch.indices and self._labels:
            place = self._labels.place(index, source.path) or Place(self.split.name, index, None)
        else:
            place = Place(self.split.name, index if source.batch.is_in_order else None, None)
        if not isinstance(place.index, int | None):
            place = place._replace(index=repr(place.index))
        return place if suspects.may_name else Place(f"{place.dataset} in the replay", place.index, None)

    def _sample_of(self, bad: Bad) -> BadSample:
        assert self.suspects
        place, about = self.place_of(bad.index, self.suspects), self.suspects.about_bad(bad)
        sample = BadSample(place.expression, place.dataset, place.index, bad.values, bad.count, about, self.split.name)
        if self._pictures_left > 0 and self._seconds_for_pictures > 0 and bad.index not in self.split.bad:
            began = time.monotonic()
            with harmless():
                sample.picture = self.suspects.picture_of(bad)
            self._seconds_for_pictures -= time.monotonic() - began
            self._pictures_left -= 1 if sample.picture else _COST_OF_NO_PICTURE
        return sample


def suspects_of(trace: Trace, program: Program) -> Suspects:
    """The suspects of a fault that is no finding of its own."""
    return Suspects(Evidence(Finding("index"), Site([], None, program)), trace, is_true_name)
