"""Adds up what the census has read, and tells the caller as it goes."""

from __future__ import annotations

import collections
import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ....report import MAX_ELEMENTS, Census, Number
from ....rules import Requirement
from ....rules.tally import Tally

_MOST_VALUES, _UPDATE_SECONDS = 100, 0.5


class Terms(NamedTuple):
    """How long a census may take, and who hears of it."""

    seconds: float | None
    """None lets it finish, and lifts the cap on its rows."""
    send: Callable[[Census | None], None]
    """It is given only the rows that are new. None withdraws what was sent."""
    note: Callable[[Census, Reading], None] = lambda census, reading: None
    """It is given each reading, once that has been added."""


class Bad(NamedTuple):
    """A sample that holds bad values."""

    index: Any
    values: list[Number]
    about: str | None = None
    count: int = 1  # type: ignore[assignment]
    """How many of its elements are bad."""


class Reading(NamedTuple):
    """What was found in some samples."""

    checked: int
    bad: list[Bad]
    counts: dict[int, int]
    """How often each whole number occurs in them."""
    unreadable: int = 0
    unsteady: int = 0
    """How many had a bad value that did not come again."""


class Counter:
    """The census so far."""

    def __init__(self, census: Census, row_of: Callable[[Bad], dict[str, Any]], shown: set[Any], terms: Terms) -> None:
        """`shown` are the indices of the samples that the finding has rows for already."""
        self.census, self._row_of, self._shown, self._terms = census, row_of, shown, terms
        self.first_rows: list[dict[str, Any]] = []
        self._bad: set[Any] = set()
        self._samples_with: collections.Counter[Number] = collections.Counter()
        self._counts: collections.Counter[int] = collections.Counter()
        self._started = self._sent_at = time.monotonic()
        self._room = None if terms.seconds is None else MAX_ELEMENTS

    @property
    def is_out_of_time(self) -> bool:
        seconds = self._terms.seconds
        return seconds is not None and time.monotonic() - self._started > seconds

    def add(self, reading: Reading) -> None:
        census = self.census
        census.checked += reading.checked
        census.unreadable += reading.unreadable
        census.unsteady += reading.unsteady
        self._counts.update(reading.counts)
        for bad in reading.bad:
            if bad.index not in self._bad:
                self._bad.add(bad.index)
                self._samples_with.update(bad.values)
                if bad.index not in self._shown:
                    census.further += 1
                    if self._room is None or census.further <= self._room:
                        census.rows.append(self._row_of(bad))
                        self.first_rows += census.rows[-1:] if census.further <= _MOST_VALUES else []
        self._terms.note(census, reading)
        if time.monotonic() - self._sent_at > _UPDATE_SECONDS:
            self.send()

    def note_chance(self) -> None:
        """Notes whether a bad value has come in one reading and not in another. Call it once all has been read."""
        self.census.is_random = bool(self.census.unsteady or self._shown - self._bad)

    def send(self) -> None:
        """Sends the census to the caller, with only the rows that are new."""
        census, self._sent_at = self.census, time.monotonic()
        census.bad = len(self._shown) + census.further  # a random transform may not give a shown one again
        census.bad_values = [
            {"value": value, "samples": count} for value, count in self._samples_with.most_common(_MOST_VALUES)
        ]
        if len(self._counts) <= _MOST_VALUES:
            census.values = [{"value": value, "count": count} for value, count in sorted(self._counts.items())]
        else:
            census.values = []
        self._terms.send(census)
        self.census = dataclasses.replace(census, rows=[])

    def tally(self, requirement: Requirement) -> Tally | None:
        """The values of the whole dataset, if it was all read. A part can mislead, since many are sorted by class."""
        counts = dict(sorted(self._counts.items()))
        if not (counts and self.census.is_complete and self._bad):
            return None
        legal = {value: count for value, count in counts.items() if requirement.allows(value)}
        return Tally(
            min(counts),
            max(counts),
            is_whole=True,
            legal=legal,
            illegal={value: count for value, count in counts.items() if value not in legal},
        )
