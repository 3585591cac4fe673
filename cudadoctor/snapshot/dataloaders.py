"""DataLoaders that are part of the way through an epoch, or whose workers are running."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import revive


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    return _iterator if issubclass(kind, _BaseDataLoaderIter) else None


def without_workers(loader: DataLoader[Any], reduced: Any) -> Any:
    """Persistent workers cannot be copied, so the copy starts its own when it is first iterated."""
    if getattr(loader, "_iterator", None) is None or not isinstance(reduced[2], dict):
        return reduced
    return (*reduced[:2], {**reduced[2], "_iterator": RestartedWorkers()}, *reduced[3:])


class RestartedWorkers:
    def _reset(self, loader: Any) -> None:
        # Starting workers draws a seed, which running ones would not have: that would change the shuffle.
        generator = loader.generator or torch.default_generator
        states = generator.get_state(), torch.get_rng_state()
        loader._iterator = loader._get_iterator()
        generator.set_state(states[0])
        torch.set_rng_state(states[1])
        loader._iterator._reset(loader)


def _iterator(iterator: Any) -> Any:
    if iterator._dataset_kind or not iterator._auto_collation:
        raise TypeError("its dataset can only be read in order")
    sampler, done = iterator._index_sampler, iterator._num_yielded
    if isinstance(sampler, list):
        remaining: Any = sampler[done:]
    elif not done and not iterator._num_workers:
        remaining = sampler  # it has drawn nothing yet
    elif type(sampler) is BatchSampler:
        order = _order(sampler.sampler, iterator._sampler_iter)[done * sampler.batch_size :]
        remaining = BatchSampler(order, sampler.batch_size, sampler.drop_last)
    else:
        raise TypeError("the order of its sampler cannot be read")
    return resumed, (iterator._dataset, remaining, iterator._collate_fn, iterator._num_workers)


def _order(sampler: Any, batches: Any) -> Any:
    """This epoch's order, read out of the suspended generators without advancing them."""
    if type(sampler) is SequentialSampler:
        return range(len(sampler))
    if type(sampler) in (list, range):
        return sampler
    if type(sampler) is RandomSampler and not sampler.replacement and batches.gi_frame:
        for inner in filter(inspect.isgenerator, gc.get_referents(batches, batches.gi_frame)):
            state = inner.gi_yieldfrom.__reduce__() if inner.gi_yieldfrom else None
            if state and len(state[1][0]) == len(sampler):
                return list(state[1][0])
    raise TypeError("the order of its sampler cannot be read")


def resumed(dataset: Any, batches: Any, collate: Any, workers: int) -> Any:
    if workers:
        revive.TARGET.get().note(
            "A half-used DataLoader iterator went on without its workers, so random transforms may differ."
        )
    return iter(DataLoader(dataset, batch_sampler=batches, collate_fn=collate, generator=torch.Generator()))
