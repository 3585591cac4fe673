"""Host copies of CUDA storages, which cannot be read once the context is dead."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import time
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

from . import scratch
from .blocks import CHUNK, Block, bytes_of
from .checksum import as_bytes, checksums

_SMALLEST_FILE = 256 << 10
_NEVER_COPIED = "it was not copied before the GPU failed"
_NO_ROOM = "it did not fit in the snapshot's memory budget"

_Key = weakref.ref[UntypedStorage]


@dataclass(eq=False)
class _Copy:
    block: Block
    checksum: int | None = None
    version: int = 0

    @property
    def size(self) -> int:
        return 0 if self.block.missing else self.block.size


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _absent(storage: UntypedStorage, reason: str) -> Block:
    return Block(str(storage.device), storage.nbytes(), missing=reason if storage.nbytes() else None)


class Mirror:
    """It holds no reference to a CUDA storage, so `del model` still frees one.

    Large copies are files: the worker maps them, and the system can reclaim their memory.
    """

    def __init__(self) -> None:
        self._copies: dict[_Key, _Copy] = {}
        self._freed: list[_Key] = []  # their copies stay until the next refresh, since a snapshot may need them
        self._folder: Path | None = None
        self._numbers = itertools.count()
        self.size = self.downloads = 0

    def left_out(self) -> Counter[str]:
        """How many storages have no copy, for each reason."""
        return Counter(filter(None, (copy.block.missing for key, copy in self._copies.items() if key() is not None)))

    def block_of(self, tensor: Tensor) -> Block:
        """Never touches the device."""
        storage = tensor.untyped_storage()
        copy = self._copies.get(weakref.ref(storage))
        if copy and _version(tensor) <= copy.version and copy.block.size == storage.nbytes():
            return copy.block
        return _absent(storage, "it changed after it was last copied" if copy else _NEVER_COPIED)

    def refresh(self, tensors: Iterable[Tensor], budget: int, deadline: float) -> None:
        """Copy what has changed, integers and small tensors first. Older copies make room for these."""
        while self._freed:
            if copy := self._copies.pop(self._freed.pop(), None):
                self._replace(copy, Block("", 0))
        wanted: dict[_Copy, UntypedStorage] = {}
        for tensor in sorted(tensors, key=lambda one: (one.is_floating_point(), one.untyped_storage().nbytes())):
            storage = tensor.untyped_storage()
            key = weakref.ref(storage, self._freed.append)
            copy = self._copies.get(key) or self._copies.setdefault(key, _Copy(_absent(storage, _NEVER_COPIED)))
            copy.version = max(copy.version, _version(tensor))
            wanted[copy] = storage
        for copy, storage in list(wanted.items()):
            if storage.nbytes() <= budget:
                budget -= storage.nbytes()
            else:
                self._replace(copy, _absent(wanted.pop(copy), _NO_ROOM))
        self._evict(wanted, budget)
        self._update(wanted, deadline)

    def close(self) -> None:
        self._copies.clear()
        if self._folder:
            scratch.remove(self._folder)
        self._folder, self.size = None, 0

    def _evict(self, wanted: dict[_Copy, UntypedStorage], room: int) -> None:
        """The largest of the others go first."""
        most = room + sum(copy.size for copy in wanted)
        if self.size <= most:
            return
        for copy in sorted(self._copies.values(), key=lambda copy: -copy.size):
            if self.size > most and copy not in wanted:
                self._replace(copy, Block(copy.block.device, copy.block.size, missing=_NO_ROOM))

    def _update(self, wanted: dict[_Copy, UntypedStorage], deadline: float) -> None:
        try:
            sums = dict(zip(wanted, checksums(list(wanted.values()))))
        except KeyboardInterrupt:  # these copies can no longer be vouched for
            self._drop(wanted, "you interrupted its copying")
            raise
        stale = {copy: wanted[copy] for copy, value in sums.items() if value is None or value != copy.checksum}
        self._drop(stale, "there was no time to copy it")  # first, so that an interrupt leaves no stale copy behind
        for copy, storage in stale.items():
            try:
                self._replace(copy, self._download(storage, deadline), sums[copy])
            except TimeoutError:
                return
            except OSError as error:
                self._replace(copy, _absent(storage, f"it could not be copied ({error.strerror or error})"))

    def _drop(self, copies: dict[_Copy, UntypedStorage], reason: str) -> None:
        for copy, storage in copies.items():
            self._replace(copy, _absent(storage, reason))

    def _replace(self, copy: _Copy, block: Block, checksum: int | None = None) -> None:
        if copy.block.path:
            with contextlib.suppress(OSError):  # on Windows, a worker may still have it mapped
                copy.block.path.unlink()
        self.size -= copy.size
        copy.block, copy.checksum = block, checksum
        self.size += copy.size

    def _download(self, storage: UntypedStorage, deadline: float) -> Block:
        if time.monotonic() > deadline:
            raise TimeoutError
        self.downloads += 1
        source, block = as_bytes(storage), Block(str(storage.device), storage.nbytes())
        if block.size < _SMALLEST_FILE:
            on_host = source.cpu().untyped_storage()
            block.data = bytes(bytes_of(on_host))
            return block
        if not (self._folder and self._folder.exists()):
            self._folder = scratch.new_folder()
        if shutil.disk_usage(self._folder).free < 2 * block.size + (256 << 20):
            raise OSError("the disk is nearly full")  # what is left is for the user's checkpoints
        block.path = self._folder / str(next(self._numbers))
        staging = torch.empty(min(CHUNK, block.size), dtype=torch.uint8, device="cpu")
        try:
            # Written, not mapped: a full disk is then an exception instead of a crash.
            with block.path.open("wb") as file:
                for piece in source.split(CHUNK):
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    staging[: len(piece)].copy_(piece)
                    file.write(bytes_of(staging.untyped_storage())[: len(piece)])
        except BaseException:
            block.path.unlink(missing_ok=True)
            raise
        return block
