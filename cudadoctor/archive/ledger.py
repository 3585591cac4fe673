"""Works out each variable's record from what was really pickled, so that the two cannot disagree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..libraries import MODEL, OPTIMIZER
from ..moment.graph import Graph
from ..moment.roots import Root
from ..moment.weights import tensors_of
from ..objects import revive
from ..objects.kinds import ATOMS, kind_finder
from ..objects.records import Record, Status, combined
from .pickler import Pickler
from .twins import Twins, unsealed

_NO_MODEL = "belongs to a model that was not saved. Create it again once you have built that model again"
_ITSELF_GONE = Record(Status.LOST, "works only in this kernel")


class Ledger:
    """Reads what a pickler has noted."""

    def __init__(self, pickler: Pickler, graph: Graph, twins: Twins, span_flaws: list[Record | None]) -> None:
        self._pickler, self._span_flaws, self._kind_of = pickler, span_flaws, kind_finder()
        self._graph, self._twins = graph, twins
        self._is_flawless = not (pickler.flaws or pickler.doubts or any(span_flaws))

    def records(self, variables: dict[str, Any]) -> tuple[dict[str, Record], dict[str, dict[str, Any]]]:
        """The record of each pickled variable, and the weights of each lost model as variables of their own."""
        records = {name: self._record(value) for name, value in variables.items()}
        weights = {}
        for name, value in variables.items():
            if not records[name].comes_back and self._is(value, MODEL) and (kept := self._weights(name)):
                weights[Root.WEIGHTS.named(name)] = kept
                records[name] = records[name]._replace(status=Status.WEIGHTS_ONLY)
        orphans = {id(tensor) for kept in weights.values() for tensor in kept.values()}
        for name, value in variables.items():
            if orphans and self._is(value, OPTIMIZER) and orphans & set(map(id, self._parts_of(value))):
                records[name] = combined([records[name], Record(Status.WITHOUT_A_PART, _NO_MODEL)])
        return records, weights

    def _record(self, value: Any) -> Record:
        if self._is_flawless:
            return Record(Status.WHOLE)
        own = self._pickler.flaws.get(id(unsealed(value))) or self._pickler.flaws.get(id(value))
        if own and own.status is Status.WITHOUT_A_PART:
            return _ITSELF_GONE
        return combined(flaw for part in self._parts_of(value) for flaw in self._flaws_of(part) if flaw)

    def _flaws_of(self, item: Any) -> Iterator[Record | None]:
        yield self._pickler.flaws.get(id(item))
        yield self._pickler.doubts.get(id(item))
        reduced = self._pickler.parts.get(id(item))
        if reduced and (reduced[0] is revive.tensor or reduced[0] is revive.array):
            yield self._span_flaws[reduced[1][0]]

    def _parts_of(self, value: Any) -> Iterator[Any]:
        """Each object that had to be pickled for this one."""
        pickler, seen, waiting = self._pickler, set(), [value]
        while waiting:
            item = pickler.twin_for(waiting.pop())
            if type(item) in ATOMS or id(item) in seen or item is pickler.program.namespace:
                continue
            seen.add(id(item))
            yield item
            kind, reduced = self._kind_of(type(item)), pickler.parts.get(id(item))
            if id(item) in pickler.large:
                waiting += pickler.large[id(item)].values()
                continue
            if reduced and reduced[0] is revive.tensor:  # which is whole without its gradient
                waiting += [reduced[2]["attributes"], reduced[2]["hooks"]] if len(reduced) > 2 else []
            elif reduced:
                waiting += reduced[1:3]
            if kind.is_container and (not reduced or any(one is not None for one in reduced[3:5])):
                waiting += kind.items_of(item)

    def _is(self, twin: Any, lineage: str) -> bool:
        return lineage in self._kind_of(type(twin)).lineage

    def _weights(self, model: str) -> dict[str, Any]:
        """What is left of a model's `state_dict`, if that includes every trainable weight."""
        graph, weights, has_trainable = self._graph, {}, False
        for path, link in tensors_of(graph, graph.roots[model]):
            if graph.span_at(link):
                span, *_, is_trainable = graph.nodes[link[0]].contents[1]
                if (flaw := self._span_flaws[span]) is None or flaw.comes_back:
                    weights[path], has_trainable = self._twins.of(link), has_trainable or is_trainable
                elif is_trainable:
                    return {}
        return weights if has_trainable else {}
