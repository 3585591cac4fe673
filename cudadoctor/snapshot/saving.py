"""Saves a state for after the restart, with what a restore needs besides the variables."""

from __future__ import annotations

import time
from typing import NamedTuple

from . import archive, environment, modules
from .checkpoint import Checkpoints
from .graph import USERS_MODULE
from .reach import Reach
from .records import Record
from .state import State
from .store import Store


class Saved(NamedTuple):
    records: dict[str, Record]
    size: int


def save_the_present(checkpoints: Checkpoints, store: Store) -> Saved:
    """On a healthy context. The GPU can still be read, so nothing is given up for the sake of a budget."""
    state = State(checkpoints.now(Reach(frozenset())))
    state.leave_out_star_imports()
    state.add(state.program.variables())
    return save(state, store, replace=False)


def save(state: State, store: Store, replace: bool, unfinished: list[str] | None = None) -> Saved:
    """`unfinished` are the variables that only the failed cell had bound."""
    for name in state.stars:
        state.walk.meet_module(name)
    state.add()
    changes = environment.changes(state.checkpoint.environ, state.program)
    details = {
        "saved_at": time.time(),
        "unfinished": unfinished or [],
        "stars": state.stars,
        "environment": changes.values,
        "withheld": changes.withheld,
        "versions": modules.versions(state.graph.modules),
        "stamps": {
            name: modules.stamp_of(name) for name in state.graph.modules if USERS_MODULE + name in state.graph.roots
        },
    }
    records: dict[str, Record] = {}
    store.save(lambda file: records.update(archive.write(state, file, details)), replace)
    return Saved({name: record for name, record in records.items() if ":" not in name}, store.newest.stat().st_size)
