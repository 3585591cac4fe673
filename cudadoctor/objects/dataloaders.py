"""The recipe for a DataLoader's iterator that is part of the way through an epoch."""

from __future__ import annotations

import gc
from types import GeneratorType
from typing import Any

from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from . import revive
from .substitutes import CannotCopy, Verbatim


def iterator(batches: Any, _: Any) -> Any:
    state = vars(batches)
    if state["_dataset_kind"] or not state["_auto_collation"]:
        raise CannotCopy("its dataset can only be read in order")
    sampler, done, batching = state["_index_sampler"], state["_num_yielded"], None
    if type(sampler) is not list and (done or state["_num_workers"]):  # so the sampler has drawn its order
        if type(sampler) is not BatchSampler:
            raise CannotCopy("the order of its sampler cannot be read")
        sampler, batching = _order(sampler.sampler, state["_sampler_iter"]), (sampler.batch_size, sampler.drop_last)
    parts = state["_dataset"], sampler, batching, done, state["_collate_fn"], state["_num_workers"]
    return revive.loader_iterator, parts


def _order(sampler: Any, batches: Any) -> Any:
    """This epoch's order, read out of the suspended generators without advancing them."""
    if type(sampler) in (SequentialSampler, list, range):
        return sampler
    if type(sampler) is RandomSampler and not sampler.replacement and sampler._num_samples is None and batches.gi_frame:
        for inner in gc.get_referents(batches, batches.gi_frame):
            if type(inner) is GeneratorType and type(inner.gi_yieldfrom) is type(iter([])):
                return Verbatim(inner.gi_yieldfrom.__reduce__()[1][0])  # type: ignore[union-attr]
    raise CannotCopy("the order of its sampler cannot be read")
