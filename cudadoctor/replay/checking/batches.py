"""Remembers the last few batches of each DataLoader, to say which sample a bad value came from."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...advice import Evidence
from ...advice.evidence import same_values
from ...advice.names import instances
from ...rules.pieces import unravel
from ..outcome import OUTCOME
from ..patching import around
from .placeholders import is_real


class _Batch(NamedTuple):
    number: int
    dataset: Any
    indices: list[Any] | None
    data: Any


# accelerate and Lightning fetch one batch ahead, so the newest need not be the one in use.
_recent: collections.deque[_Batch] = collections.deque(maxlen=3)


def install() -> None:
    around(_BaseDataLoaderIter, "_reset", _reset)
    around(_BaseDataLoaderIter, "_next_index", _next_index)
    around(_BaseDataLoaderIter, "__next__", _next)


def _asked_for(iterator: Any) -> collections.deque[Any]:
    return vars(iterator).setdefault("_asked_for", collections.deque())


def _reset(reset: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
    _asked_for(iterator).clear()
    reset(iterator, *args, **kwargs)


def _next_index(next_index: Callable[..., Any], iterator: Any) -> Any:
    indices = next_index(iterator)
    _asked_for(iterator).append(indices)
    return indices


def _next(fetch: Callable[..., Any], iterator: Any) -> Any:
    data = fetch(iterator)
    indices = _asked_for(iterator).popleft() if _asked_for(iterator) else None
    known = not iterator._dataset_kind and iterator._auto_collation and getattr(iterator, "_in_order", True)
    # Its tensors are listed now, since the cell may replace or remove the items of a dict.
    fields = [tensor for _, tensor in instances({"batch": data}, Tensor)]
    _recent.append(_Batch(iterator._num_yielded, iterator._dataset, indices if known else None, fields))
    OUTCOME.batches += 1
    return data


def locate(evidence: Evidence) -> None:
    """Name the batch and the samples, where the bad values can be seen in a batch. Otherwise say nothing."""
    finding = evidence.finding
    match = None if finding.message else next(_matches(evidence), None)
    if match is None:
        if not _recent and OUTCOME.steps:
            finding.batch = OUTCOME.steps + (torch._C._current_autograd_node() is None)
        return
    batch, field, places = match
    finding.batch = batch.number
    name = _dataset_name(evidence, batch.dataset)
    for element, place in zip(finding.elements, places):
        element["batch"] = batch.number
        if batch.indices is not None and field.shape[:1] == (len(batch.indices),):
            index = batch.indices[unravel(place, field.shape)[0]]
            element["sample"] = f"{name}[{index.item() if hasattr(index, 'item') else index!r}]"
    finding.sample = finding.elements[0].get("sample")
    evidence.population = _whole_field(batch, field, evidence)


def _matches(evidence: Evidence) -> Iterator[tuple[_Batch, Tensor, list[int]]]:
    """A field that equals the op's argument; failing that, one with the same bad values in the same order.

    The oldest comes first, since equal values would have failed there first.
    """
    values, requirement = evidence.values, evidence.requirement
    assert values is not None and requirement
    bad = values[requirement.violations(values)]
    fields = [
        (batch, field)
        for batch in _recent
        for field in batch.data
        if field.layout is torch.strided and is_real(field) and field.is_floating_point() == values.is_floating_point()
    ]
    for whole in (True, False):
        for batch, field in fields:
            flat = field.detach().reshape(-1)
            if whole and not (len(flat) == values.numel() and same_values(flat, values)):
                continue
            places = requirement.violations(flat).nonzero()[:, 0]
            if len(places) == len(bad) and same_values(flat[places], bad):
                yield batch, field, places.tolist()


def _dataset_name(evidence: Evidence, dataset: Any) -> str:
    named = list(instances(evidence.namespace, type(dataset)))
    same = (name for name, value in named if value is dataset)
    # Trainer drops a dataset's unused columns, which makes a new object with the same rows.
    hub = sys.modules.get("datasets")
    is_table = hub is not None and isinstance(dataset, hub.Dataset)
    alike = (name for name, value in named if is_table and len(value) == len(dataset) and _same_rows(value, dataset))
    return next(same, None) or next(alike, "dataset")


def _same_rows(full: Any, reduced: Any) -> bool:
    columns = reduced.column_names
    same_order = (full._indices and full._indices.table) == (reduced._indices and reduced._indices.table)
    return (
        same_order and set(columns) <= set(full.column_names) and full.data.select(columns).table == reduced.data.table
    )


def _whole_field(batch: _Batch, field: Tensor, evidence: Evidence) -> Tensor | None:
    """One batch says little about how labels are numbered, so advice gets them all where that is free."""
    dataset = batch.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or len(dataset.tensors) != len(batch.data):
        return None
    whole = next(whole for whole, part in zip(dataset.tensors, batch.data) if part is field)
    unchanged = evidence.values is not None and evidence.values.numel() == field.numel()
    return whole if unchanged and is_real(whole) and not whole.is_floating_point() else None
