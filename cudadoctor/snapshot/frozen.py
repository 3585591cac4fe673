"""The state from before the cell that killed the context. Later cells replace none of it."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from ..program import Program, variables_in
from .checkpoint import Checkpoint
from .reach import EVERYTHING, Reach
from .records import Record, Status
from .state import State

_USED = Record(Status.READ_LATE, "is newer: a cell used it after the failure")
_CREATED = Record(Status.READ_LATE, "is newer: it was created after the failure")
_REBOUND = Record(
    Status.MAY_BE_OLDER, "has its value from before the failure. The one that you gave it later was not kept"
)

# Never emptied: on a dead context, freeing a pinned batch can abort the process.
_kept_alive: dict[int, Any] = {}


def keep_alive(program: Program, *others: Any) -> None:
    _kept_alive.update((id(value), value) for value in (*program.namespace.values(), *others))


class Frozen:
    def __init__(self, checkpoint: Checkpoint, is_late: bool) -> None:
        self.checkpoint, self.is_late = checkpoint, is_late
        """Late means that no checkpoint was taken before the failed cell."""
        self.touched: set[str] = set()
        """Names that cells have used since the failure."""
        self._namespace = checkpoint.graph.program.namespace
        self._at_failure = dict(self._namespace)

    def new_names(self) -> list[str]:
        return variables_in(
            self._namespace, self._namespace.keys() - self._at_failure.keys() - self.checkpoint.graph.roots.keys()
        )

    def for_replay(self, reach: Reach, extras: list[str]) -> tuple[State, list[str]]:
        """The checkpoint with whatever else `reach` needs, and a caveat for each difference.

        `extras` go along for advice alone, so they earn no caveat.
        """
        state, before = State(self.checkpoint, is_for_replay=True), self.checkpoint.graph
        wanted = Reach(reach.names | (before.names - {EVERYTHING})).among(self._namespace)
        rebound = list(filter(self._is_rebound, wanted))
        state.leave_out([*self._made_by_failed_cell(), *rebound])
        self._add(state, reach.among(self._namespace))
        state.replace(rebound)
        needed = state.names
        state.add_for_advice(extras)
        if self.is_late:
            return state, [
                "No snapshot was taken before the failed cell. Host data and random state are as it left "
                "them, so the order of batches may differ."
            ]
        caveats = [f"`{name}` was bound after the failure, and its new value was used." for name in rebound]
        return state, caveats + [
            f"`{name}` was not used by the failed cell, so it was read after the failure."
            for name in needed
            if name not in {*before.roots, *rebound} and type(self._namespace.get(name)) is not ModuleType
        ]

    def for_saving(self) -> tuple[State, list[str]]:
        """Every variable, but for those that the failed cell made, which are named instead."""
        # Running a setup cell again after the failure must not replace the trained model with a fresh one.
        state, new = State(self.checkpoint, self._namespace | self._at_failure), self.new_names()
        starred = state.leave_out_star_imports()
        unfinished = [name for name in self._made_by_failed_cell() if name not in starred]
        state.leave_out([*unfinished, *new])
        self._add(state, variables_in(self._at_failure))
        state.replace([name for name in new if name not in starred])
        state.notes = {name: _USED for name in state.names if self._was_used(name)}
        state.notes |= dict.fromkeys(filter(self._is_rebound, variables_in(self._namespace)), _REBOUND)
        state.notes |= dict.fromkeys(new, _CREATED)
        return state, unfinished

    def _add(self, state: State, names: list[str]) -> None:
        untouched = [] if self.is_late else [name for name in names if not self._was_used(name)]
        state.add(untouched, touched=names)

    def _was_used(self, name: str) -> bool:
        return name in self.touched and name not in self.checkpoint.graph.roots

    def _is_rebound(self, name: str) -> bool:
        return name not in self._at_failure or self._at_failure[name] is not self._namespace[name]

    def _made_by_failed_cell(self) -> list[str]:
        return variables_in(self._at_failure, self._at_failure.keys() - self.checkpoint.bound)
