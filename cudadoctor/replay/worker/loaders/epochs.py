"""Each loader's passes through its dataset, and the last few batches."""

from __future__ import annotations

import collections
import dataclasses
import enum
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....program import Program
from ....rules.sites import Line, site_of
from ....trails import Stack, stack_at
from ..cuda import marks
from ..current import PASS
from ..following import View, is_followable
from .feeds import Feed
from .fields import Path, tensors_of, texts_of

_MOST_LOADERS = 8
_FEWEST_RECENT, _MOST_RECENT, _MOST_RECENT_BYTES = 3, 128, 64 << 20
_serials = itertools.count()


class Items(enum.Enum):
    """How a dataset's items stand to the batches of a loader that has no feed."""

    ROWS = enum.auto()
    """Each is a row of a batch, in the dataset's own order."""
    MIXED_ROWS = enum.auto()
    """Workers or a collate function may have changed their order."""
    BATCHES = enum.auto()


@dataclasses.dataclass(eq=False)
class Epoch:
    """One pass through a loader."""

    dataset: Any
    feed: Feed | None
    """None if its samples cannot be asked for by index."""
    number: int | None
    """Counting from 1. None unless every earlier one was seen, and whole."""
    length: int | None
    indices: list[list[Any]] = dataclasses.field(default_factory=list)
    """Of each batch that the code has been given."""
    lines: tuple[Line, ...] = ()
    """The user's lines that go through it."""
    items: Items = Items.ROWS
    is_finished: bool = False
    is_altered: bool = False
    """Whether the code was given other batches than the loader's own."""
    was_whole_on_the_gpu: bool = False
    follows_a_whole_one: bool = False
    passed: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    """How often each check has held while one of its batches was the newest."""


class Drawn(NamedTuple):
    """A batch as it leaves a loader."""

    number: int
    """Counting from 1. It is 0 for one that has no place in the loader's order."""
    indices: list[Any]
    data: Any
    is_put_together: bool = False


Draw = Callable[[], Drawn]
"""Takes the loader's next batch, or raises StopIteration."""
Chooser = Callable[[Epoch, Draw], Any]
"""Gives the data of the batch that the code gets next, or raises StopIteration."""


class Ticket:
    """The mark on all that is computed from one batch."""

    def __init__(self, source: object) -> None:
        self.source = source
        self.serial = next(_serials)
        self.is_checked = False


def newest_tickets(tickets: Iterable[Ticket]) -> tuple[Ticket, ...]:
    """One for each source."""
    return tuple({one.source: one for one in sorted(tickets, key=lambda one: one.serial)}.values())


class Batch(NamedTuple):
    """One batch that a loader has given."""

    number: int
    epoch: Epoch
    indices: list[Any]
    """Empty if they are not known."""
    fields: dict[Path, Tensor]
    views: dict[Path, View]
    """Each field as the loader gave it."""
    stack: Stack
    operations: int
    """How many the pass had run when the batch before it came."""
    texts: dict[Path, list[str]] = {}  # noqa: RUF012
    """Its fields of text, if it has no indices."""
    start: int = 0
    """How many samples came before it."""
    ticket: Ticket | None = None

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(view.region.size * view.dtype.itemsize for view in self.views.values())

    @property
    def is_in_order(self) -> bool:
        """Whether its rows are sure to be the dataset's own, from `start` on."""
        return self.epoch.items is Items.ROWS


# accelerate and Lightning fetch one batch ahead, and Trainer all those of one optimizer step.
RECENT: collections.deque[Batch] = collections.deque()
_epochs: dict[tuple[int, Any], Epoch] = {}
"""By dataset, and by the user's lines that go through it."""
_lines_seen: set[Any] = set()
_operations = 0


def saw_every_batch() -> bool:
    """Whether the cell used loaders, and went through each to its end at least once."""
    return bool(_epochs) and all(epoch.is_finished or epoch.follows_a_whole_one for epoch in _epochs.values())


def that_passed(check: Any, failing: Epoch) -> list[Epoch]:
    """A whole pass through each other dataset, if it made this check for every batch."""
    others = (one for one in _epochs.values() if one.dataset is not failing.dataset and one.is_finished)
    others = (one for one in others if one.was_whole_on_the_gpu or not one.is_altered)
    return list({id(one.dataset): one for one in others if one.passed[check] >= len(one.indices) > 0}.values())


def begin(dataset: Any, feed: Feed | None, batches: Any, items: Items) -> Epoch:
    site = site_of(sys._getframe(), Program.main())
    lines = tuple((id(line.code), line.number) for line in site.lines)
    last = _epochs.pop((id(dataset), lines), None)
    try:
        length = len(batches)
    except TypeError:
        length = None
    epoch = Epoch(dataset, feed, _number_after(last, dataset, lines), length, lines=tuple(site.lines), items=items)
    epoch.follows_a_whole_one = bool(last and (last.is_finished or last.follows_a_whole_one))
    _epochs[id(dataset), lines] = epoch
    _lines_seen.add(lines)
    if len(_epochs) > _MOST_LOADERS:
        del _epochs[next(iter(_epochs))]
    return epoch


def _number_after(last: Epoch | None, dataset: Any, lines: Any) -> int | None:
    whole = [one for one in _epochs.values() if one.is_finished]
    if last is None:  # the cell may make its dataset anew for each epoch, or go through it from another line
        number = None if lines in _lines_seen or any(one.dataset is dataset for one in whole) else 1
    elif len(last.indices) == 1 and not last.is_finished:  # a look at one batch is no epoch
        number = last.number
    else:
        number = last.number + 1 if last.number and last.is_finished else None
    # A loader that is used only in some epochs has had fewer passes than the others.
    return number if number and all(one.number and one.number <= number for one in whole) else None


def batch_of(epoch: Epoch, drawn: Drawn, start: int, ticket: Ticket | None = None) -> Batch:
    """A batch as it is now, since the code may replace or remove the items of a dict."""
    fields = tensors_of(drawn.data)
    with torch._C.DisableTorchFunction():
        views = {path: View.of(one) for path, one in fields.items() if is_followable(one)}
    for view in views.values():
        view.past.is_from_a_batch = True
    texts = {} if drawn.indices else texts_of(drawn.data)
    stack = stack_at(sys._getframe())
    return Batch(drawn.number, epoch, drawn.indices, fields, views, stack, _operations, texts, start, ticket)


def note(batch: Batch) -> None:
    """Remembers a batch that the code is given."""
    global _operations
    epoch = batch.epoch
    epoch.indices.append(batch.indices)
    epoch.is_finished |= batch.number == epoch.length and not (epoch.is_altered and len(epoch.indices) == 1)
    for view in batch.views.values():
        marks.set_on(view.storage, marks.on(view.storage)._replace(tickets=(batch.ticket,)))
    RECENT.append(batch)
    while len(RECENT) > _FEWEST_RECENT and not _may_be_waiting(RECENT[0]):
        RECENT.popleft()
    _operations = PASS.operations
    PASS.batches += 1


def _may_be_waiting(batch: Batch) -> bool:
    """Whether a batch may have been fetched ahead, and is worth its memory."""
    if batch.epoch is not RECENT[-1].epoch or (batch.ticket and batch.ticket.is_checked):
        return False
    return len(RECENT) <= _MOST_RECENT and len(RECENT) * batch.size <= _MOST_RECENT_BYTES
