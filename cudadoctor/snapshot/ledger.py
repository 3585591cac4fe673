"""Works out each variable's record from what was really pickled, so that the two cannot disagree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from . import revive
from .kinds import ATOMS, MODEL, OPTIMIZER, kind_finder
from .pickler import Pickler
from .records import WEIGHTS, Record, Status, combined
from .substitutes import Sealed

_NO_MODEL = "belongs to a model that was not saved. Create it again once you have built that model again"
_ITSELF_GONE = Record(Status.LOST, "belongs to this kernel")


class Ledger:
    def __init__(self, pickler: Pickler, span_flaws: list[Record | None]) -> None:
        self._pickler, self._span_flaws, self._kind_of = pickler, span_flaws, kind_finder()
        self._is_flawless = not (pickler.flaws or pickler.doubts or any(span_flaws))

    def records(self, variables: dict[str, Any]) -> tuple[dict[str, Record], dict[str, dict[str, Any]]]:
        """For the pickled variables. Also gives the weights of each lost model, as variables of their own."""
        records = {name: self._record(value) for name, value in variables.items()}
        weights = {}
        for name, value in variables.items():
            if not records[name].comes_back and self._is(value, MODEL) and (kept := self._weights(value)):
                weights[WEIGHTS + name] = kept
                records[name] = records[name]._replace(status=Status.WEIGHTS_ONLY)
        orphans = {id(tensor) for kept in weights.values() for tensor in kept.values()}
        for name, value in variables.items():
            if orphans and self._is(value, OPTIMIZER) and orphans & set(map(id, self._parts_of(value))):
                records[name] = combined([records[name], Record(Status.WITHOUT_A_PART, _NO_MODEL)])
        return records, weights

    def _record(self, value: Any) -> Record:
        if self._is_flawless:
            return Record(Status.WHOLE)
        own = self._pickler.flaws.get(id(_unsealed(value))) or self._pickler.flaws.get(id(value))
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

    def _weights(self, model: Any) -> dict[str, Any]:
        """What is left of a model's `state_dict`, if that includes every trainable weight."""
        weights, has_trainable = {}, False
        for path, tensor in self._tensors_in(model, "", set()):
            recipe = tensor.sealed_recipe
            if recipe[0] is revive.tensor:
                flaw, is_trainable = self._span_flaws[recipe[1][0]], recipe[1][-1]
                if flaw is None or flaw.comes_back:
                    weights[path], has_trainable = tensor, has_trainable or is_trainable
                elif is_trainable:
                    return {}
        return weights if has_trainable else {}

    def _tensors_in(self, model: Any, prefix: str, outer: set[int]) -> Iterator[tuple[str, Sealed]]:
        parts = object.__getattribute__(model, "__dict__")
        own = {**parts.get("_parameters", {}), **parts.get("_buffers", {})}
        for name, tensor in own.items():
            if type(tensor) is Sealed and name not in parts.get("_non_persistent_buffers_set", ()):
                yield prefix + name, tensor
        for name, child in parts.get("_modules", {}).items():
            if self._is(child, MODEL) and id(child) not in outer:
                yield from self._tensors_in(child, f"{prefix}{name}.", outer | {id(model)})


def _unsealed(value: Any) -> Any:
    is_seal = type(value) is Sealed and value.sealed_recipe[0] is revive.same
    return value.sealed_recipe[1][0] if is_seal else value
