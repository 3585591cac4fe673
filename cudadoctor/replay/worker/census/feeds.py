"""How a loader makes a batch of its samples, so that any of them can be read again."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, default_collate

from ....libraries import is_instance
from ..cuda.redirects import Redirects
from ..sandbox.places import PLACES

Path = tuple[Any, ...]
"""The keys that lead to a field of a batch or of a sample."""

_DEEPEST, _WIDEST = 4, 64
_GRAPH = "torch_geometric.BaseData"


class Sample(NamedTuple):
    """One item of a dataset, and the files that loading it opened."""

    index: Any
    """In the loader's dataset."""
    data: Any
    files: tuple[str, ...] = ()
    """Those that were opened to read it."""


class Feed(NamedTuple):
    """A dataset, and how its loader fetches and collates samples."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    workers: int = 0
    start_worker: Callable[[int], None] | None = None
    fetch: Callable[[Any], Any] | None = None
    """If that is not simply `dataset[index]`."""

    @property
    def stacks(self) -> bool:
        """Whether row k of each field is sure to be sample k's."""
        return self.collate is default_collate

    def samples(self, indices: Sequence[Any]) -> list[Sample]:
        """The samples at these indices, without those that the loader would skip."""
        if not self.fetch and _reads_in_bulk(self.dataset):
            return [Sample(index, data) for index, data in zip(indices, self.dataset.__getitems__(list(indices)))]
        fetch, samples = self.fetch or self.dataset.__getitem__, []
        with PLACES.noting_reads() as files:
            for index in indices:
                if (data := fetch(index)) is not None:
                    samples.append(Sample(index, data, tuple(files)))
                files.clear()
        return samples

    def batch_of(self, samples: Sequence[Sample]) -> dict[Path, Tensor]:
        """The fields of these samples, collated. A collate function may sort its list, or take keys out of a sample."""
        rows = [one.data for one in samples]
        return tensors_of(self.collate(list(map(copy.copy, rows)) if isinstance(rows[0], (Mapping, list)) else rows))


def _reads_in_bulk(dataset: Any) -> bool:
    return _reads_in_bulk(dataset.dataset) if _is_a(dataset, Subset) else bool(getattr(dataset, "__getitems__", None))


def _is_a(dataset: Any, cls: type[Any]) -> bool:
    """Whether the dataset is of this class, and reads its items as that does."""
    return getattr(type(dataset), "__getitem__", None) is cls.__getitem__


def plain_index(index: Any) -> Any:
    """An index as a Python number, if it is a tensor or an array with no axes."""
    return index.item() if getattr(index, "shape", None) == () else index


def unwrapped(dataset: Any, index: Any) -> Iterator[tuple[Any, Any]]:
    """The dataset and each one inside it that holds this sample, with the sample's index there."""
    yield dataset, index
    if _is_a(dataset, Subset):
        yield from unwrapped(dataset.dataset, plain_index(dataset.indices[index]))
    elif _is_a(dataset, ConcatDataset):
        part = int(np.searchsorted(dataset.cumulative_sizes, index, side="right"))
        yield from unwrapped(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))


def parts_of(dataset: Any, rows: np.ndarray, places: np.ndarray) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """Each innermost dataset of many samples, their rows in it, and which of `places` those are."""
    if _is_a(dataset, Subset):
        yield from parts_of(dataset.dataset, np.asarray(dataset.indices)[rows], places)
    elif _is_a(dataset, ConcatDataset):
        for part, start, end in zip(dataset.datasets, [0, *dataset.cumulative_sizes], dataset.cumulative_sizes):
            inside = (start <= rows) & (rows < end)
            yield from parts_of(part, rows[inside] - start, places[inside])
    elif len(rows):
        yield dataset, rows, places


def leaves_of(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves of a sample or a batch, each with its path. A list of numbers is one leaf."""
    items: Any
    if isinstance(value, Tensor):
        items = None
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, (list, tuple)):
        is_numbers = bool(path) and all(isinstance(one, (int, float)) for one in value[:2])
        items = None if is_numbers or len(value) > _WIDEST else enumerate(value)
    elif is_instance(value, _GRAPH):
        items = value.to_dict().items()
    elif isinstance(value, type) or hasattr(type(value), "__array_interface__"):
        items = None
    else:
        items = [one for one in getattr(value, "__dict__", {}).items() if not one[0].startswith("_")] or None
    if items is None or len(path) >= _DEEPEST:
        yield path, value
    else:
        for key, item in items:
            yield from leaves_of(item, (*path, key))


def tensors_of(batch: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves_of(batch) if isinstance(leaf, Tensor)}


def leaf_at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key] if isinstance(value, (tuple, dict, list, Mapping)) else getattr(value, key)
    return value


def numbers_of(leaf: Any) -> np.ndarray | None:
    """A leaf as an array, or None if it is not numbers."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if isinstance(leaf, Tensor):
            with torch._C.DisableTorchFunction():
                return (leaf.float() if leaf.dtype is torch.bfloat16 else leaf).detach().numpy()
        if isinstance(leaf, (int, float, list, tuple, np.ndarray, np.generic)):
            return array if (array := np.asarray(leaf)).dtype.kind in "iufb" else None
    return None


@contextlib.contextmanager
def as_in_a_loader(uses_gpu: bool) -> Iterator[None]:
    """Runs a dataset's code unchecked and at full speed, from inside a checked op."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        redirects = Redirects({}) if uses_gpu else contextlib.nullcontext()
        with torch._C._EnableTorchFunction(), torch._C._DisableTorchDispatch(), redirects:
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)
