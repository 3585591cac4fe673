"""Host copies of CUDA storages, which cannot be read once the context is dead."""

from __future__ import annotations

import itertools
import os
import shutil
import time
import timeit
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...machine import scratch
from .blocks import CHUNK, Block
from .budget import Limits, Rank, Thing, plan

NEVER_COPIED = "it was not copied before the GPU failed"
NO_ROOM = "there was not enough memory to copy it"
NO_TIME = "there was no time to copy it"
_SMALLEST_FILE = 256 << 10
_SHARE_OF_DISK = 0.5
_MANY = 5_000

Key = weakref.ref[Any]
"""A weak reference to a storage."""


def key_of(storage: Any) -> Key:
    key = weakref.ref(storage)
    hash(key)  # only then can it be looked up after its storage has gone
    return key


class Sighting(NamedTuple):
    """A CUDA storage that a walk has met."""

    key: Key
    thing: Thing
    version: int
    """The highest `_version` of its tensors. That can show that a copy is stale, but never that it is current."""


class Copy(NamedTuple):
    """The copy of one storage."""

    block: Block
    thing: Thing
    version: int
    checksum: int | None = None


class Files:
    """The temporary folder of a mirror and its forks. It is made when it is first needed."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._numbers = itertools.count()

    def folder(self) -> Path:
        if not (self._folder and self._folder.exists()):
            self._folder = scratch.new_folder()
        return self._folder

    def new_path(self) -> Path:
        return self.folder() / str(next(self._numbers))

    def names(self) -> set[str]:
        return set(os.listdir(self._folder)) if self._folder and self._folder.exists() else set()

    def remove(self) -> None:
        if self._folder:
            scratch.remove(self._folder)
        self._folder = None


class Mirror:
    """The copies of a program's CUDA storages.

    It holds no reference to a CUDA storage, so `del model` still frees one. Large copies are files: the worker maps
    them, and the system can reclaim their memory.
    """

    def __init__(self) -> None:
        self.copies: dict[Key, Copy] = {}
        self.size = self.downloads = 0
        self._needed = 0  # the size, if nothing were left out
        self.files = Files()

    def fork(self) -> Mirror:
        """One that starts with the same copies, and changes by itself."""
        fork = Mirror()
        vars(fork).update(vars(self), copies=dict(self.copies))
        return fork

    def drop(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._set(key, None)

    def left_out(self, rank: Rank | None = None) -> Counter[str]:
        """How many storages have no copy, for each reason."""
        if self.size == self._needed:
            return Counter()
        copies = (copy for key, copy in self.copies.items() if key() is not None and rank in (None, copy.thing.rank))
        return Counter(copy.block.missing for copy in copies if copy.block.missing)

    def refresh(
        self, sightings: list[Sighting], limits: Limits, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """Bring the copies of these storages up to date. If it raises, no copy is left that it knew to be stale."""
        storages = self._admit(sightings, limits)
        stale = self._stale(storages)
        for key in stale:
            self._leave_out(key, NO_TIME)
        for key, _, version in sightings:
            if key in storages and self.copies[key].version < version:
                self._set(key, self.copies[key]._replace(version=version))
        self._copy(stale, storages, time.monotonic() + limits.seconds, on_progress)

    def estimate(self, sightings: list[Sighting], limits: Limits) -> float:
        """How many seconds a refresh would take in the middle of training, from a trial on a piece of one storage."""
        from .checksum import checksums

        storages = self._admit(sightings, limits)
        copies = [self.copies[key] for key in storages]
        stale = [copy for copy in copies if copy.block.missing or copy.thing.rank in (Rank.TRAINABLE, Rank.OPTIMIZER)]
        if not any(copy.block.size for copy in stale):
            return 0
        piece, seconds = max(storages.values(), key=lambda storage: storage.nbytes())[:CHUNK], 0.0
        for trial, chosen in ((lambda: checksums([piece]), copies), (lambda: self._download(piece), stale)):
            seconds += timeit.timeit(trial, number=1) * sum(copy.block.size for copy in chosen) / piece.nbytes()
        return seconds

    def has_changed(self, keys: Iterable[Key]) -> bool:
        """Whether any of these storages differs from its copy. One that found no room has nothing to differ from."""
        wanted = (key for key in keys if key in self.copies and self.copies[key].block.missing != NO_ROOM)
        return bool(self._stale({key: storage for key in wanted if (storage := key()) is not None}))

    def close(self) -> None:
        self.copies, self.size, self._needed = {}, 0, 0
        self.files.remove()

    def _admit(self, sightings: list[Sighting], limits: Limits) -> dict[Key, Any]:
        """Takes note of these storages, and returns those that have room."""
        self.drop([key for key in self.copies if key() is None])
        storages = {one.key: storage for one in sightings if (storage := one.key()) is not None}
        for key, thing, _ in sightings:
            if key in storages:
                self._track(key, storages[key], thing)
        if storages and self._needed > limits.memory:
            chosen = self._make_room(limits)
            return {key: storage for key, storage in storages.items() if self.copies[key].thing in chosen}
        return storages

    def _set(self, key: Key, copy: Copy | None) -> None:
        for one, sign in ((self.copies.pop(key, None), -1), (copy, 1)):
            if one:
                self._needed += sign * one.block.size
                self.size += 0 if one.block.missing else sign * one.block.size
        if copy:
            self.copies[key] = copy

    def _track(self, key: Key, storage: Any, thing: Thing) -> None:
        copy = self.copies.get(key)
        if copy is None or copy.block.size != storage.nbytes():
            self._set(key, Copy(Block(str(storage.device), storage.nbytes(), missing=NEVER_COPIED), thing, 0))
        elif thing != copy.thing:
            self._set(key, copy._replace(thing=thing.or_else(copy.thing)))

    def _make_room(self, limits: Limits) -> set[Thing]:
        """Plans over every storage that is known, and drops the copies that have lost their place."""
        sizes: dict[Thing, int] = {}
        for copy in self.copies.values():
            sizes[copy.thing] = sizes.get(copy.thing, 0) + copy.block.size
        disk = int((scratch.free_disk() + self.size) * _SHARE_OF_DISK) if limits.may_use_disk else 0
        chosen = plan(sizes, limits.memory, disk)
        for key, copy in list(self.copies.items()):
            if copy.thing not in chosen and copy.block.missing != NO_ROOM:
                self._leave_out(key, NO_ROOM)
        return chosen

    def _stale(self, storages: dict[Key, Any]) -> dict[Key, int | None]:
        """The new checksum of each storage whose copy is not known to be current."""
        if not storages:
            return {}
        from .checksum import checksums

        sums = dict(zip(storages, checksums(list(storages.values()))))
        has_files = any(self.copies[key].block.path for key in sums)
        files = self.files.names() if has_files else set()

        def is_current(copy: Copy, checksum: int | None) -> bool:
            is_there = copy.block.path is None or copy.block.path.name in files
            return checksum is not None and checksum == copy.checksum and is_there

        return {key: checksum for key, checksum in sums.items() if not is_current(self.copies[key], checksum)}

    def _copy(
        self, stale: dict[Key, int | None], storages: dict[Key, Any], deadline: float, on_progress: Callable[[], None]
    ) -> None:
        def keep_time() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError
            on_progress()

        def urgency(key: Key) -> tuple[Any, ...]:
            # A replay buffer of countless small tensors must not take the model's time.
            thing = self.copies[key].thing
            return counts[thing] > _MANY, thing.rank, places[thing]

        counts = Counter(self.copies[key].thing for key in stale)
        places = {thing: place for place, thing in enumerate(counts)}
        for key in sorted(stale, key=urgency):
            try:
                block = self._download(storages[key], keep_time)
                self._set(key, self.copies[key]._replace(block=block, checksum=stale[key]))
            except TimeoutError:
                return
            except OSError as error:
                self._leave_out(key, f"it could not be copied ({error.strerror or error})")

    def _leave_out(self, key: Key, reason: str) -> None:
        copy = self.copies[key]
        block = Block(copy.block.device, copy.block.size, missing=reason if copy.block.size else None)
        self._set(key, copy._replace(block=block, checksum=None))

    def _download(self, storage: Any, on_chunk: Callable[[], None] = lambda: None) -> Block:
        on_chunk()
        self.downloads += 1
        source = Block(str(storage.device), storage.nbytes(), owner=storage)
        if source.size < _SMALLEST_FILE:
            return Block(source.device, source.size, data=b"".join(map(bytes, source.chunks())))
        if shutil.disk_usage(self.files.folder()).free < 2 * source.size + (256 << 20):
            raise OSError("the disk is nearly full")  # what is left is for the user's checkpoints
        return Block.in_file(self.files.new_path(), source, on_chunk)
