"""torch's `DataLoader`, and so the loaders of Trainer, Lightning and PyG."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from ....libraries import belongs_to
from ..following import RECORD
from ..patching import around
from . import epochs
from .feeds import Feed


def install() -> None:
    around(_BaseDataLoaderIter, "_reset", _reset)
    around(_BaseDataLoaderIter, "_next_index", _next_index)
    around(_BaseDataLoaderIter, "__next__", _next)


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
    if belongs_to(type(iterator._dataset), "fastai.data.load", "cudadoctor"):
        return fetch(iterator)  # fastai's are noted as they leave its own loader, and the census's not at all
    feed = _feed_of(iterator)
    try:
        # A batch that can be read again is recorded only then, as one from a worker must be.
        with RECORD.held(on=False) if feed else contextlib.nullcontext():
            data = fetch(iterator)
    except StopIteration:
        if epoch := vars(iterator).get("_epoch"):
            epoch.is_finished = True
        raise
    if "_epoch" not in vars(iterator):
        iterator._epoch = epochs.begin(iterator._dataset, feed, iterator)
    asked = _asked_for(iterator)
    epochs.note(iterator._epoch, iterator._num_yielded, asked.popleft() if asked else None, data)
    return data


def _feed_of(iterator: Any) -> Feed | None:
    if iterator._dataset_kind or not iterator._auto_collation or not getattr(iterator, "_in_order", True):
        return None
    return Feed(iterator._dataset, iterator._collate_fn, iterator._num_workers, vars(iterator).get("_worker_init_fn"))
