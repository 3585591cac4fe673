"""A snapshot is a series of pickles. A later one refers to the objects of earlier ones, so they stay shared."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from .graph import ATOMS, walk
from .pickler import OverLimit, Pickler, Seen, Sink

_keys = itertools.count()


@dataclass
class Layer:
    """Pickled `[name, value]` pairs that share one memo. It keeps none of their objects alive."""

    key: int = field(default_factory=lambda: next(_keys))
    data: bytes = b""
    names: list[str] = field(default_factory=list)
    places: dict[int, int] = field(default_factory=dict)
    """From an object's id to its place in the memo."""
    identities: dict[int, weakref.ref[Any]] = field(default_factory=dict)


def dump(pending: Iterable[tuple[str, Any]], seen: Seen, sink: Sink) -> tuple[Layer, BaseException | None]:
    """Pickle until an item fails: the memo then holds objects that were never written, so the layer ends."""
    layer, pickler, failure, end = Layer(), Pickler(sink, seen), None, 0
    pair: list[Any] = []
    seen.identities = layer.identities
    for name, value in pending:
        seen.variable, pair = name, [name, value]
        try:
            pickler.dump(pair)
        except (Exception, OverLimit) as error:
            failure = error.with_traceback(None)
            break
        layer.names.append(name)
        end = sink.tell()
    memo = pickler.memo.copy()
    written = memo.get(id(pair), (len(memo),))[0] if failure else len(memo)
    layer.places = {key: place for key, (place, _) in memo.items() if place < written}
    sink.truncate(end)
    layer.data = sink.getvalue()
    pickler.clear_memo()
    return layer, failure


def references(
    layers: list[Layer], bulk: dict[int, int], untouched: list[Any], deadline: float
) -> Callable[[Any], tuple[Any, ...] | None]:
    """A function that gives the reference to an object which those layers, or the bulk, already hold.

    An id may have been reused since. A weak reference settles that for most objects. Lists and dicts have
    none, so they count only when reached from `untouched` values, which are older than the layers.
    """

    def by_id(item: Any) -> tuple[Any, ...] | None:
        key = id(item)
        if key in bulk:
            return "bulk", bulk[key]
        return next((("shared", layer.key, layer.places[key]) for layer in layers if key in layer.places), None)

    older = walk(untouched, stop=lambda item: bool(by_id(item)), deadline=deadline)
    proven = {id(item): (reference, item) for item in older if (reference := by_id(item))}

    def reference_to(item: Any) -> tuple[Any, ...] | None:
        if type(item) in ATOMS:
            return None
        key = id(item)
        if key in proven:
            return proven[key][0]
        for layer in layers:
            if key in layer.identities and key in layer.places and layer.identities[key]() is item:
                return "shared", layer.key, layer.places[key]
        return None

    return reference_to
