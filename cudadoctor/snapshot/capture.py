"""Takes a snapshot, and adds to one."""

from __future__ import annotations

import copy
import math
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import settings
from .blocks import Owner, Span, address_of, keep_on_host
from .graph import ATOMS, CONTAINERS, data_globals, is_users_module, sample, walk
from .layers import Layer, dump, references
from .mirror import Mirror
from .pickler import OverLimit, Seen, Sink, dense_parts
from .reach import Reach

BULK, MODULE = "bulk:", "module:"


class Limits(NamedTuple):
    memory: int
    seconds: float = math.inf


class Bulk(NamedTuple):
    """A large container as a shallow copy, or something large that cannot change."""

    value: Any
    variable: str
    can_change: bool


class Snapshot:
    """Some of the notebook's variables as they were at one moment."""

    def __init__(self, mirror: Mirror, device_alive: bool) -> None:
        self.mirror = mirror
        self._values: Mapping[str, Any] = _namespace()
        self.settings = settings.read(device_alive)
        self.layers: list[Layer] = []
        self.spans: list[Span] = []
        self.bulk: list[Bulk] = []
        self.reached: set[str] = set()
        """Every name that was looked for, bound or not."""
        self.postponed: dict[str, int] = {}
        """Variables for which there was no time or room, with the ids of their values."""
        self.failed: dict[str, str] = {}
        self.lost: dict[int, tuple[str, str]] = {}
        self.modules: set[str] = set()
        self.files: set[str] = set()
        self._is_complete = False
        self._span_numbers: dict[int, int] = {}
        self._bulk_numbers: dict[int, int] = {}
        self._originals: list[Any] = []  # alive while pickling, so that no other object takes their ids
        self._fresh: list[tuple[Span, Owner, Tensor | None]] = []

    @classmethod
    def take(cls, reach: Reach, mirror: Mirror, limits: Limits, cell_will_run: bool) -> Snapshot:
        """On a healthy context."""
        started = time.monotonic()
        snapshot = cls(mirror, device_alive=True)
        with torch._C.DisableTorchFunction():
            # Objects get a tenth of the time, since they can still be read after a fault and tensors cannot.
            snapshot._add_variables(reach.names, [], cell_will_run, started + limits.seconds / 10, limits.memory)
            room = limits.memory - sum(len(layer.data) for layer in snapshot.layers)
            on_device = [tensor for _, _, tensor in snapshot._fresh if tensor is not None and tensor.is_cuda]
            if snapshot.postponed:
                late = [_namespace()[name] for name in snapshot.postponed if name in _namespace()]
                on_device += device_tensors(late, time.monotonic() + limits.seconds / 10)
            if on_device:
                mirror.refresh(on_device, room, started + limits.seconds)
            snapshot._keep_data(room - mirror.size, cell_will_run, may_hold=not reach.deletes)
        return snapshot

    def completed(
        self, untouched: Iterable[str] = (), rebound: Iterable[str] = (), values: Mapping[str, Any] | None = None
    ) -> Snapshot:
        """A copy that is ready to write, with these variables added as they are now. Reads no GPU memory.

        `untouched` names have had the same values since the snapshot; `rebound` ones replace what it has.
        Both are read from `values`, or else from the notebook.
        """
        whole = copy.copy(self)
        vars(whole).update({key: copy.copy(value) for key, value in vars(self).items() if key != "mirror"})
        whole._values = namespace = values or _namespace()
        rebound = set(rebound)
        late = {name for name, key in self.postponed.items() if id(namespace.get(name)) == key} - set(self.names)
        whole.reached -= late | rebound
        with torch._C.DisableTorchFunction():
            names = (set() if self._is_complete else whole._add_bulk()) | set(untouched) | late
            older = [namespace[name] for name in Reach(frozenset(names - whole.reached - rebound)).among(namespace)]
            whole._add_variables(names | rebound, older, False, math.inf, math.inf)
            whole._keep_data(sys.maxsize, will_change=False, may_hold=True)
        whole._is_complete = True
        return whole

    @property
    def names(self) -> list[str]:
        return list({name: 0 for layer in self.layers for name in layer.names if ":" not in name})

    def with_extras(self, names: list[str]) -> Snapshot:
        """Also those variables whose objects it holds anyway, as `train_set` is held by its loader."""
        aliases = [
            name
            for name, value in list(self._values.items())
            if name not in self.reached
            and any(id(value) in layer.identities and layer.identities[id(value)]() is value for layer in self.layers)
        ]
        return self.completed([*names, *aliases])

    def doubts(self) -> Iterator[tuple[str, str]]:
        """Variables that may no longer be as they were at that moment, and why."""
        for span in self.spans:
            if span.block and (change := span.block.change()):
                yield span.variable, f"holds an array too large to copy, which {change}"
        for bulk in self.bulk:
            if bulk.can_change:
                yield bulk.variable, "has too many items to copy them all, so a change inside one would show"
        for name in self.postponed:
            yield name, "was too large or slow to copy in time, so it was read after the cell had run"

    def _add_variables(self, names: Iterable[str], older: list[Any], defer: bool, deadline: float, room: float) -> None:
        seen = Seen(self._span_of, self._defer if defer else None, None, names=set(names), lost=self.lost)
        pending, done = self._pending(seen), list(older)
        while True:
            if self.layers:
                seen.earlier = references(self.layers, self._bulk_numbers, done, deadline)
            layer, failure = dump(pending, seen, Sink(deadline, room))
            self.layers.append(layer)
            if failure is None:
                break
            if isinstance(failure, OverLimit):
                self._postpone([seen.variable, *(name for name, _ in pending)])
                break
            self.failed[seen.variable] = f"`{seen.variable}` cannot be copied ({type(failure).__name__})"
            if not older:  # within one capture, no value can have changed
                done = [value for name, value in self._values.items() if name in seen.names]
        self.reached |= seen.names
        self.modules |= seen.modules
        self.files |= seen.files

    def _pending(self, seen: Seen) -> Iterator[tuple[str, Any]]:
        """Pickling a notebook function reaches its globals, so the list grows while it is worked through."""
        namespace = self._values
        while True:
            names = [name for name in Reach(frozenset(seen.names)).among(namespace) if name not in self.reached]
            modules = [MODULE + name for name in seen.modules if isinstance(name, str) and is_users_module(name)]
            names += [name for name in modules if name not in self.reached]
            if not names:
                return
            self.reached.update(names)
            for name in names:
                module = sys.modules.get(name.removeprefix(MODULE)) if name.startswith(MODULE) else None
                yield name, data_globals(module) if module else namespace.get(name)

    def _postpone(self, names: list[str]) -> None:
        namespace = self._values
        self.postponed.update({name: id(namespace[name]) for name in names if name in namespace})

    def _add_bulk(self) -> set[str]:
        """The bulk is loaded first, so it refers to nothing else. Returns the globals that it reaches."""
        seen = Seen(self._span_of, None, None, lost=self.lost)
        pending = ((f"{BULK}{number}", bulk.value) for number, bulk in enumerate(self.bulk))
        while self.bulk:
            layer, failure = dump(pending, seen, Sink(math.inf, math.inf))
            self.layers.insert(0, layer)
            if failure is None:
                break
        self.modules |= seen.modules
        self.files |= seen.files
        return seen.names

    def _defer(self, value: Any, variable: str) -> int:
        number = self._bulk_numbers.get(id(value))
        if number is None:
            number = self._bulk_numbers[id(value)] = len(self.bulk)
            is_container = type(value) in CONTAINERS
            can_change = is_container and any(type(item) not in ATOMS for item in sample(value))
            self.bulk.append(Bulk(copy.copy(value) if is_container else value, variable, can_change))
            self._originals.append(value)
        return number

    def _span_of(self, owner: Owner, tensor: Tensor | None, variable: str) -> int:
        number = self._span_numbers.get(id(owner))
        if number is None or self.spans[number].owner() is not owner:
            number = self._span_numbers[id(owner)] = len(self.spans)
            if variable.startswith(BULK):
                variable = self.bulk[int(variable.removeprefix(BULK))].variable
            self.spans.append(Span(weakref.ref(owner), variable.removeprefix(MODULE), address_of(owner)[1]))
        if self.spans[number].block is None:
            self._fresh.append((self.spans[number], owner, tensor))
        return number

    def _keep_data(self, room: int, will_change: bool, may_hold: bool) -> None:
        on_host = {}
        for span, owner, tensor in self._fresh:
            if tensor is not None and tensor.is_cuda:
                span.block = self.mirror.block_of(tensor)
            else:
                on_host[span] = owner
        keep_on_host(list(on_host.items()), room, will_change, may_hold)
        self._fresh, self._originals = [], []


def _namespace() -> dict[str, Any]:
    return sys.modules["__main__"].__dict__


def device_tensors(values: list[Any], deadline: float) -> list[Tensor]:
    tensors = (item for item in walk(values, follow_globals=True, deadline=deadline) if issubclass(type(item), Tensor))
    plain = (one for one in tensors if type(one).__torch_dispatch__ is Tensor.__torch_dispatch__)
    usable = (one for one in plain if one.is_cuda and not (one.is_nested or torch.nn.parameter.is_lazy(one)))
    return [part for tensor in usable for part in dense_parts(tensor)]


def refresh(reach: Reach, mirror: Mirror, limits: Limits) -> None:
    """After a healthy cell, so that a later failure can keep what this cell computed."""
    namespace, started = _namespace(), time.monotonic()
    with torch._C.DisableTorchFunction():
        tensors = device_tensors([namespace[name] for name in reach.among(namespace)], started + limits.seconds / 10)
        mirror.refresh(tensors, limits.memory, started + limits.seconds)
