"""Saves a frozen state for after the restart, and says what is safe."""

from __future__ import annotations

import os
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import archive
from .capture import Snapshot
from .frozen import Frozen
from .graph import FRONT_END, TRACKERS, belongs_to, walk
from .store import Store


class Saved(NamedTuple):
    safe: list[str]
    size: int
    lost: dict[str, str]
    """With the reason for each."""
    unfinished: list[str]
    """Variables that only the failed cell had bound."""


def save(frozen: Frozen, store: Store, replace: bool) -> Saved:
    snapshot, notes, unfinished = frozen.for_saving()
    lost = _lost(snapshot, frozen.values)
    safe = [name for name in snapshot.names if name not in lost]
    details = {
        "saved_at": time.time(),
        "safe": safe,
        "notes": notes,
        "unfinished": unfinished,
        "late": frozen.is_late,
        "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }
    store.save(lambda file: archive.write(snapshot, file, details, for_worker=False), replace)
    return Saved(safe, store.newest.stat().st_size, lost, unfinished)


def _lost(snapshot: Snapshot, namespace: dict[str, Any]) -> dict[str, str]:
    """The variables that need something which is not in the snapshot."""
    by_id = dict(snapshot.lost)
    lost = dict(snapshot.lost.values())
    connected = (name for name in snapshot.names if belongs_to(type(namespace.get(name)), FRONT_END | TRACKERS))
    lost |= dict.fromkeys(connected, "it belongs to this kernel")
    for span in snapshot.spans:
        if span.block and (why := span.block.why_missing()):
            lost.setdefault(span.variable, f"it holds a tensor or array that is gone: {why}")
            if (owner := span.owner()) is not None:
                by_id[id(owner)] = span.variable, lost[span.variable]
    with torch._C.DisableTorchFunction():
        # An object is pickled once, so the variables that share it have to be searched for.
        for name in set(snapshot.names) - set(lost) if by_id else ():
            for item in walk([namespace.get(name)]):
                has_storage = issubclass(type(item), Tensor) and torch._C._has_storage(item)
                if found := by_id.get(id(item.untyped_storage() if has_storage else item)):
                    lost[name] = found[1]
                    break
    return {name: why for name, why in lost.items() if name in snapshot.names} | snapshot.failed
