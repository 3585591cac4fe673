"""What the user calls a sample, and how they would recognise it."""

from __future__ import annotations

import functools
import os
from typing import Any

from torch import Tensor
from torch.utils.data import TensorDataset

from ....advice.names import instances
from ....advice.pretrained import is_tokenizer
from ....libraries import is_instance
from ....program import is_library, short_path
from .feeds import Feed, Path, Sample, leaves_of, numbers_of, unwrapped

_LONGEST_TEXT, _FIRST_TOKENS, _MOST_FILES = 60, 24, 2


class Namer:
    """Names the samples of one loader."""

    def __init__(self, namespace: dict[str, Any], feed: Feed, path: Path) -> None:
        self._namespace, self._feed, self._path = namespace, feed, path
        self._found: dict[int, tuple[str, Any, Any] | None] = {}

    def expression(self, index: Any) -> str | None:
        """The code for a sample, in the innermost dataset that has a name, since a split may be drawn anew."""
        place = self._place(index)
        return place and f"{place[0]}[{place[2]!r}]"

    def about(self, sample: Sample) -> str | None:
        """The sample's file, or the start of its text."""
        leaves = dict(leaves_of(sample.data))
        files = [*sample.files, *(getattr(leaf, "filename", None) for leaf in leaves.values())]
        if own := [
            short_path(file)
            for file in files
            if isinstance(file, str) and os.path.isfile(file) and not is_library(file)
        ]:
            return ", ".join(list(dict.fromkeys(own))[-_MOST_FILES:])
        texts = [leaf for leaf in leaves.values() if isinstance(leaf, str)] or self._texts_in_table(sample.index)
        tokens = numbers_of(leaves.get(("input_ids",)))
        if not texts and tokens is not None and self._tokenizer:
            known = [one for one in tokens.reshape(-1)[:_FIRST_TOKENS].tolist() if 0 <= one < len(self._tokenizer)]
            texts = [self._tokenizer.decode(known, skip_special_tokens=True)]
        text = " ".join(max(texts, key=len, default="")[: 4 * _LONGEST_TEXT].split())
        return (text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…") or None

    def _place(self, index: Any) -> tuple[str, Any, Any] | None:
        """A name, the dataset that has it, and the sample's index there."""
        for dataset, inner in reversed(list(unwrapped(self._feed.dataset, index))):
            if id(dataset) not in self._found:
                self._found[id(dataset)] = self._find(dataset)
            if found := self._found[id(dataset)]:
                name, named, rows = found
                return name, named, inner if rows is None else rows[inner].as_py()
        return None

    def _find(self, dataset: Any) -> tuple[str, Any, Any] | None:
        """A name for the dataset, the dataset that has that name, and the rows of it that this one has, if those
        differ.
        """
        own = next((name for name, value in self._variables if value is dataset), None)
        if own and "." not in own:
            return _indexed(own, dataset), dataset, None
        if is_table(dataset):  # Trainer drops unused columns, which makes a new object
            for name, full in self._variables:
                if full is not dataset and is_table(full) and _has_columns_of(full, dataset):
                    if full._indices is None:
                        return name, full, dataset._indices and dataset._indices.column(0)
                    if dataset._indices is not None and full._indices.table == dataset._indices.table:
                        return name, full, None
        if not own and type(dataset) is TensorDataset and self._feed.stacks:
            field = dataset.tensors[self._path[0]]
            own = next((name for name, value in self._variables if value is field), None)
        return (_indexed(own, dataset), dataset, None) if own else None

    def _texts_in_table(self, index: Any) -> list[str]:
        place = self._place(index)
        if not (place and is_table(place[1])):
            return []
        _, table, row = place
        row = row if table._indices is None else table._indices.column(0)[row].as_py()
        return [column[row].as_py() or "" for column in table.data.columns if str(column.type).endswith("string")]

    @functools.cached_property
    def _variables(self) -> list[tuple[str, Any]]:
        """The shortest expressions first."""
        found = list(instances(self._namespace, object, depth=3))
        # fastai's loaders are in a list, but users know them by these properties.
        loaders = [(name, value) for name, value in found if is_instance(value, "fastai.DataLoaders")]
        parts = [
            (f"{name}.{part}", one.dataset)
            for name, value in loaders
            for part, one in zip(("train_ds", "valid_ds"), value.loaders)
        ]
        return [*(entry for entry in found if entry[0].isidentifier()), *parts, *found]

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """The user's tokenizer, if there is no doubt which."""
        found = {
            id(value): value for _, value in self._variables if not isinstance(value, Tensor) and is_tokenizer(value)
        }
        return next(iter(found.values())) if len(found) == 1 else None


def is_table(dataset: Any) -> bool:
    """Whether it is a Hugging Face dataset."""
    return is_instance(dataset, "datasets.Dataset")


def _has_columns_of(full: Any, reduced: Any) -> bool:
    columns = reduced.column_names
    return set(columns) <= set(full.column_names) and full.data.select(columns).table == reduced.data.table


def _indexed(name: str, dataset: Any) -> str:
    """A table of fastai's or pandas's takes a column's name in brackets."""
    return f"{name}.iloc" if hasattr(type(dataset), "iloc") else name
