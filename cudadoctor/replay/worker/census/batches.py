"""Follows each loader through its epochs, and remembers the last few batches."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ....imports import when_imported
from ....libraries import belongs_to
from ....program import Program
from ....rules.sites import site_of
from ..current import PASS
from ..patching import around
from .feeds import Feed, Path, plain_index, tensors_of
from .lineage import computation_of


@dataclasses.dataclass(eq=False)
class Epoch:
    """One pass through a loader."""

    dataset: Any
    feed: Feed | None
    """None if its samples cannot be asked for by index."""
    number: int | None
    """Counting from 1 at this line of the cell. None if earlier passes were left halfway."""
    length: int | None
    indices: list[list[Any]] = dataclasses.field(default_factory=list)
    """Of each batch so far."""
    is_finished: bool = False
    follows_a_whole_one: bool = False


class Batch(NamedTuple):
    """One batch that a loader has given."""

    number: int
    epoch: Epoch
    indices: list[Any]
    """Empty if they are not known."""
    fields: dict[Path, Tensor]
    computations: dict[Path, object]
    """Of each field, as the loader gave it."""


# accelerate and Lightning fetch one batch ahead, so the newest need not be the one in use.
RECENT: collections.deque[Batch] = collections.deque(maxlen=3)
_MOST_LOADERS = 8
_epochs: dict[Any, Epoch] = {}


def install() -> None:
    around(_BaseDataLoaderIter, "_reset", _reset)
    around(_BaseDataLoaderIter, "_next_index", _next_index)
    around(_BaseDataLoaderIter, "__next__", _next)
    when_imported("fastai.data.load", lambda module: around(module.DataLoader, "__iter__", _iterate_fastai))


def saw_every_batch() -> bool:
    """Whether the cell used loaders, and went through each to its end at least once."""
    return bool(_epochs) and all(epoch.is_finished or epoch.follows_a_whole_one for epoch in _epochs.values())


def is_over(epoch: Epoch) -> bool:
    """Whether the cell has begun another pass in this one's place."""
    return all(epoch is not current for current in _epochs.values())


def _begin(dataset: Any, feed: Feed | None, batches: Any) -> Epoch:
    key = id(dataset), *((id(line.code), line.number) for line in site_of(sys._getframe(), Program.main()).lines)
    last = _epochs.pop(key, None)
    try:
        length = len(batches)
    except TypeError:
        length = None
    if last is None:  # unless the cell makes its dataset anew for each epoch, or each fold
        is_remade = any(other[1:] == key[1:] and epoch.length == length for other, epoch in _epochs.items())
        number = None if is_remade else 1
    elif len(last.indices) == 1 and not last.is_finished:  # a look at one batch is no epoch
        number = last.number
    else:
        number = last.number + 1 if last.number and last.is_finished else None
    _epochs[key] = epoch = Epoch(dataset, feed, number, length)
    epoch.follows_a_whole_one = bool(last and (last.is_finished or last.follows_a_whole_one))
    if len(_epochs) > _MOST_LOADERS:
        del _epochs[next(iter(_epochs))]
    return epoch


def _note(epoch: Epoch, number: int, indices: Any, data: Any) -> None:
    """Remembers a batch. Its tensors are listed now, since the cell may replace or remove the items of a dict."""
    indices = [] if epoch.feed is None or indices is None else [plain_index(one) for one in indices]
    epoch.indices.append(indices)
    epoch.is_finished = number == epoch.length
    fields = tensors_of(data)
    with torch._C.DisableTorchFunction():
        RECENT.append(
            Batch(number, epoch, indices, fields, {path: computation_of(one) for path, one in fields.items()})
        )
    PASS.count_batch()


def _asked_for(iterator: Any) -> collections.deque[Any]:
    return vars(iterator).setdefault("_asked_for", collections.deque())


def _reset(reset: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    _asked_for(iterator).clear()
    vars(iterator).pop("_epoch", None)
    reset(iterator, loader, *args, **kwargs)


def _next_index(next_index: Callable[..., Any], iterator: Any) -> Any:
    indices = next_index(iterator)
    _asked_for(iterator).append(indices)
    return indices


def _next(fetch: Callable[..., Any], iterator: Any) -> Any:
    if belongs_to(type(iterator._dataset), "fastai.data.load", __package__):
        return fetch(iterator)  # fastai's are noted as they leave its own loader, and the census's not at all
    try:
        data = fetch(iterator)
    except StopIteration:
        if epoch := vars(iterator).get("_epoch"):
            epoch.is_finished = True
        raise
    if "_epoch" not in vars(iterator):
        iterator._epoch = _begin(iterator._dataset, _feed_of(iterator), iterator)
    asked = _asked_for(iterator)
    _note(iterator._epoch, iterator._num_yielded, asked.popleft() if asked else None, data)
    return data


def _feed_of(iterator: Any) -> Feed | None:
    if iterator._dataset_kind or not iterator._auto_collation or not getattr(iterator, "_in_order", True):
        return None
    return Feed(iterator._dataset, iterator._collate_fn, iterator._num_workers, vars(iterator).get("_worker_init_fn"))


def _iterate_fastai(iterate: Callable[..., Iterator[Any]], loader: Any) -> Iterator[Any]:
    def collate(items: list[Any]) -> Any:
        return loader.after_batch(loader.do_batch(items))

    feed, epoch = Feed(loader.dataset, collate, loader.fake_l.num_workers, fetch=loader.do_item), None
    for number, data in enumerate(iterate(loader), 1):
        epoch = epoch or _begin(loader.dataset, feed if loader.indexed and loader.n and loader.bs else None, loader)
        order = vars(loader).get("_DataLoader__idxs")
        _note(
            epoch, number, order[(number - 1) * loader.bs : number * loader.bs] if epoch.feed and order else None, data
        )
        yield data
