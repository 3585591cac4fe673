"""fastai's `DataLoader`, which transforms each batch after it has been collated."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ....imports import when_imported
from ..patching import around
from . import epochs
from .feeds import Feed


def install() -> None:
    when_imported("fastai.data.load", lambda module: around(module.DataLoader, "__iter__", _iterate))


def _iterate(iterate: Callable[..., Iterator[Any]], loader: Any) -> Iterator[Any]:
    def collate(items: list[Any]) -> Any:
        return loader.after_batch(loader.do_batch(items))

    has_indices = loader.indexed and loader.n and loader.bs
    feed = Feed(loader.dataset, collate, loader.fake_l.num_workers, fetch=loader.do_item) if has_indices else None
    epoch = None
    for number, data in enumerate(iterate(loader), 1):
        epoch = epoch or epochs.begin(loader.dataset, feed, loader)
        order = vars(loader).get("_DataLoader__idxs")
        indices = order[(number - 1) * loader.bs : number * loader.bs] if feed and order else None
        epochs.note(epoch, number, indices, data)
        yield data
