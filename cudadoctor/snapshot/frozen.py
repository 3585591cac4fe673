"""The state from before the cell that killed the context. Later cells replace none of it."""

from __future__ import annotations

import sys
from typing import Any

from .capture import Snapshot
from .mirror import Mirror
from .reach import EVERYTHING, Reach, variables

# Never emptied: on a dead context, freeing a pinned batch aborts the process.
_kept_alive: dict[int, Any] = {}


def keep_alive(*others: Any) -> None:
    values = (*sys.modules["__main__"].__dict__.values(), *others)
    _kept_alive.update((id(value), value) for value in values)


class Frozen:
    def __init__(self, snapshot: Snapshot | None, mirror: Mirror) -> None:
        self.is_late = snapshot is None
        """No snapshot was taken before the failed cell."""
        self._snapshot = snapshot or Snapshot(mirror, device_alive=False)
        self._namespace = sys.modules["__main__"].__dict__
        self._at_failure = dict(self._namespace)
        self.touched: set[str] = set()
        """Names that cells have used since the failure."""

    @property
    def values(self) -> dict[str, Any]:
        return self._namespace | self._at_failure

    def new_names(self) -> list[str]:
        return variables(self._namespace.keys() - self._at_failure.keys(), self._namespace)

    def _is_rebound(self, name: str) -> bool:
        return name not in self._at_failure or self._at_failure[name] is not self._namespace[name]

    def for_replay(self, reach: Reach, extras: list[str]) -> tuple[Snapshot, list[str]]:
        """The snapshot with whatever else `reach` needs, and a caveat for each difference.

        `extras` go along for advice alone, so they earn no caveat.
        """
        base = self._snapshot
        wanted = Reach(reach.names | (base.reached - {EVERYTHING})).among(self._namespace)
        rebound = [name for name in wanted if self._is_rebound(name)]
        needed = base.completed(self._unreached(reach.among(self._namespace)), rebound)
        whole = needed.with_extras(extras)
        if self.is_late:
            return whole, [
                "No snapshot was taken before the failed cell. Host data and random state are as it left "
                "them, so the order of batches may differ."
            ]
        caveats = [f"`{name}` {why}." for name, why in base.doubts()]
        caveats += [f"`{name}` was bound after the failure, and its new value was used." for name in rebound]
        known = {*base.names, *rebound, *base.postponed}
        caveats += [
            f"`{name}` was not used by the failed cell, so it was read after the failure."
            for name in needed.names
            if name not in known and not isinstance(self._namespace.get(name), type(sys))
        ]
        return whole, list(dict.fromkeys(caveats))

    def for_saving(self) -> tuple[Snapshot, dict[str, str], list[str]]:
        """Every variable; a note on each that is newer than the rest; and those that the failed cell made."""
        base, values = self._snapshot, self.values
        # Running a setup cell again after the failure must not replace the trained model with a fresh one.
        names, new = variables(values, values), self.new_names()
        unreached = self._unreached(names)
        whole = base.completed(unreached, new, values)
        notes = dict(base.doubts())
        notes |= {name: "newer: a cell used it after the failure" for name in unreached if name in self.touched}
        rebound = filter(self._is_rebound, variables(self._namespace, self._namespace))
        notes |= dict.fromkeys(rebound, "this is its value from before the failure; the newer one was not kept")
        notes |= dict.fromkeys(new, "newer: it was bound after the failure")
        saved = {*whole.names, *whole.failed}
        return whole, notes, [name for name in names if name not in saved]

    def _unreached(self, names: list[str]) -> list[str]:
        reached = self._snapshot.reached
        return [] if EVERYTHING in reached else [name for name in names if name not in reached]
