"""Each loader's passes through its dataset, and the last few batches."""

from __future__ import annotations

import collections
import dataclasses
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....program import Program
from ....rules.sites import site_of
from ....trails import Stack, stack_at
from ..current import PASS
from ..following import View, is_followable
from .feeds import Feed, plain_index
from .fields import Path, tensors_of

_MOST_LOADERS = 8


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
    """Of each batch so far."""
    is_finished: bool = False
    follows_a_whole_one: bool = False
    passed: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    """How often each check has held while one of its batches was the newest."""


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


# accelerate and Lightning fetch one batch ahead, so the newest need not be the one in use.
RECENT: collections.deque[Batch] = collections.deque(maxlen=3)
_epochs: dict[tuple[int, Any], Epoch] = {}
"""By dataset, and by the user's lines that go through it."""
_lines_seen: set[Any] = set()
_operations = 0


def saw_every_batch() -> bool:
    """Whether the cell used loaders, and went through each to its end at least once."""
    return bool(_epochs) and all(epoch.is_finished or epoch.follows_a_whole_one for epoch in _epochs.values())


def is_over(epoch: Epoch) -> bool:
    """Whether the cell has begun another pass in this one's place."""
    return all(epoch is not current for current in _epochs.values())


def that_passed(check: Any, failing: Epoch) -> list[Epoch]:
    """A whole pass through each other dataset, if it made this check for every batch."""
    others = (one for one in _epochs.values() if one.dataset is not failing.dataset and one.is_finished)
    return list({id(one.dataset): one for one in others if one.passed[check] >= len(one.indices) > 0}.values())


def begin(dataset: Any, feed: Feed | None, batches: Any) -> Epoch:
    lines = tuple((id(line.code), line.number) for line in site_of(sys._getframe(), Program.main()).lines)
    last = _epochs.pop((id(dataset), lines), None)
    try:
        length = len(batches)
    except TypeError:
        length = None
    epoch = Epoch(dataset, feed, _number_after(last, dataset, lines), length)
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


def note(epoch: Epoch, number: int, indices: Any, data: Any) -> None:
    """Remembers a batch. Its tensors are listed now, since the cell may replace or remove the items of a dict."""
    global _operations
    indices = [] if epoch.feed is None or indices is None else [plain_index(one) for one in indices]
    epoch.indices.append(indices)
    epoch.is_finished = number == epoch.length
    fields = tensors_of(data)
    with torch._C.DisableTorchFunction():
        views = {path: View.of(one) for path, one in fields.items() if is_followable(one)}
    for view in views.values():
        view.past.is_from_a_batch = True
    RECENT.append(Batch(number, epoch, indices, fields, views, stack_at(sys._getframe()), _operations))
    _operations = PASS.operations
    PASS.count_batch()
