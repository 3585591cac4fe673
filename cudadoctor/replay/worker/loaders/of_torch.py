"""torch's `DataLoader`, and so the loaders of Trainer, Lightning and PyG."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ....libraries import belongs_to
from ..patching import around
from . import epochs
from .epochs import Chooser, Drawn, Epoch, Items
from .feeds import Feed, plain_indices


def install(choose: Chooser) -> None:
    around(_BaseDataLoaderIter, "_reset", _reset)
    around(_BaseDataLoaderIter, "_next_index", _next_index)
    around(_BaseDataLoaderIter, "__next__", functools.partial(_next, choose))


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


def _next(choose: Chooser, fetch: Callable[..., Any], iterator: Any) -> Any:
    if belongs_to(type(iterator._dataset), "fastai.data.load", "cudadoctor"):
        return fetch(iterator)  # fastai's are noted as they leave its own loader, and the census's not at all
    if "_epoch" not in vars(iterator):
        vars(iterator)["_epoch"] = epochs.begin(iterator._dataset, _feed_of(iterator), iterator, _items_of(iterator))
    epoch = vars(iterator)["_epoch"]
    return choose(epoch, functools.partial(_draw, fetch, iterator, epoch))


def _draw(fetch: Callable[..., Any], iterator: Any, epoch: Epoch) -> Drawn:
    asked = _asked_for(iterator)
    try:
        data = fetch(iterator)
    finally:  # a batch that raises is used up too
        indices = asked.popleft() if asked else ()
    return Drawn(iterator._num_yielded, plain_indices(indices) if epoch.feed else [], data)


def _feed_of(iterator: Any) -> Feed | None:
    if iterator._dataset_kind or not iterator._auto_collation or not getattr(iterator, "_in_order", True):
        return None
    start_worker, sampler = vars(iterator).get("_worker_init_fn"), getattr(iterator._index_sampler, "sampler", None)
    return Feed(iterator._dataset, iterator._collate_fn, iterator._num_workers, start_worker, sampler=sampler)


def _items_of(iterator: Any) -> Items:
    if not iterator._auto_collation:
        return Items.BATCHES
    is_in_order = iterator._dataset_kind and iterator._num_workers <= 1 and iterator._collate_fn is default_collate
    return Items.ROWS if is_in_order else Items.MIXED_ROWS
