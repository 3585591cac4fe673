"""Brings saved variables back into a fresh kernel."""

from __future__ import annotations

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from . import settings
from .archive import PYTHON, Archive, Unreadable
from .blocks import CHUNK, bytes_of
from .checksum import as_bytes
from .graph import walk
from .loader import Loader
from .substitutes import Inert, Missing, Unavailable


class Outcome(NamedTuple):
    name: str
    restored: bool
    kind: str
    note: str


class Restored(NamedTuple):
    outcomes: list[Outcome]
    notes: list[str]
    exhausted: bool
    """Whether the file has nothing more to give."""


class _Restorer(Loader):
    replaying = False

    def __init__(self, archive: Archive) -> None:
        super().__init__(archive)
        self.notes: list[str] = []
        self._blocks: list[torch.UntypedStorage | str] = []

    def read_blocks(self) -> None:
        """All of them, and before any pickle runs, so that an altered file changes nothing."""
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            reads = []
            for block in self.manifest["blocks"]:
                self._blocks.append(storage := _allocate(block))
                if not isinstance(storage, str):
                    chunks = range(len(block["checksums"]))
                    reads += [pool.submit(self._read_chunk, block, number, storage) for number in chunks]
            for read in reads:
                read.result()

    def _read_chunk(self, block: dict[str, Any], number: int, storage: torch.UntypedStorage) -> None:
        start = number * CHUNK
        target = as_bytes(storage)[start : start + CHUNK]
        if storage.is_cuda:
            staging = torch.empty_like(target, device="cpu")
            self.archive.read_chunk(block, number, bytes_of(staging.untyped_storage()))
            target.copy_(staging)
        else:
            self.archive.read_chunk(block, number, bytes_of(storage)[start : start + CHUNK])

    def new_storage(self, block: int, offset: int, size: int, variable: str) -> torch.UntypedStorage:
        storage = self._blocks[block]
        if isinstance(storage, str):
            raise Unavailable(storage)
        return storage if size == storage.nbytes() else storage[offset : offset + size]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _allocate(block: dict[str, Any]) -> torch.UntypedStorage | str:
    """Or the reason why not."""
    if "missing" in block:
        return f"it holds a tensor or array that is gone: {block['missing']}"
    try:
        return torch.empty(block["size"], dtype=torch.uint8, device=block["device"]).untyped_storage()
    except (RuntimeError, AssertionError) as error:
        return f"it needs room on {block['device']} ({str(error).partition('.')[0]})"


def restore(archive: Archive, overwrite: bool) -> Restored:
    manifest, namespace = archive.manifest, sys.modules["__main__"].__dict__
    if manifest["python"] != PYTHON:
        raise Unreadable(f"it was saved by Python {manifest['python']}, and this is Python {PYTHON}")
    restorer = _Restorer(archive)
    if manifest["visible_devices"] and not torch.cuda.is_initialized():
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", manifest["visible_devices"])
    restorer.read_blocks()
    _return_to_folders(restorer)
    inert_before = Inert.made
    restorer.load()

    outcomes, exhausted = [], True
    for name, value in sorted(restorer.values.items()):
        if ":" in name:
            continue
        kind = "" if type(value) in (Missing, Inert) else type(value).__name__
        why = "it belonged to the old kernel" if type(value) is Inert else restorer.what_is_missing(value)
        if not why and name in namespace and namespace[name] is not value and not overwrite:
            why = "you have defined it since the restart; `--overwrite` replaces it"
        if not why:
            namespace[name] = value
        exhausted &= not (why and name in manifest["safe"] and type(value) is not Inert)
        note = why or manifest["notes"].get(name) or (_inert_part(value) if Inert.made != inert_before else "")
        outcomes.append(Outcome(name, not why, kind, note))
    outcomes += [
        Outcome(name, False, "", "newer: only the failed cell had bound it") for name in manifest["unfinished"]
    ]
    _apply_settings(restorer)
    return Restored(outcomes, restorer.notes, exhausted)


def _inert_part(value: Any) -> str:
    found = any(type(item) is Inert for item in walk([value]))
    return "a widget, tracker or thread inside it belonged to the old kernel, and now does nothing" if found else ""


def _return_to_folders(restorer: _Restorer) -> None:
    """The user's own modules, and their relative paths, are found from there."""
    folder = restorer.settings["folder"]
    if folder and folder != os.getcwd() and os.path.isdir(folder):
        os.chdir(folder)
        restorer.note(f"The working folder is `{folder}` again.")
    sys.path += [entry for entry in restorer.manifest["path"] if entry not in sys.path and os.path.exists(entry)]


def _apply_settings(restorer: _Restorer) -> None:
    settings.apply(restorer.settings)
    states = restorer.settings["cuda_random"]
    for device, state in enumerate(states[: torch.cuda.device_count()] if states else ()):
        torch.cuda.set_rng_state(settings.state_tensor(state), device)
