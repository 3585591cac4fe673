"""Host copies of CUDA storages, which cannot be read once the context is dead."""

from __future__ import annotations

import itertools
import shutil
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from . import scratch
from .blocks import CHUNK, Block
from .checksum import as_bytes, checksums

_SMALLEST_FILE = 256 << 10
NEVER_COPIED = "it was not copied before the GPU failed"


@dataclass
class _Copy:
    block: Block
    checksum: int | None = None
    version: int = 0


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Mirror:
    """It holds no reference to a CUDA storage, so `del model` still frees one.

    Large copies are files: the worker maps them, and the system can reclaim their memory.
    """

    def __init__(self) -> None:
        self._copies: dict[StorageWeakRef, _Copy] = {}
        self._folder: Path | None = None
        self._numbers = itertools.count()
        self.downloads = 0

    @property
    def size(self) -> int:
        return sum(copy.block.size for copy in self._copies.values() if not copy.block.missing)

    def left_out(self) -> Counter[str]:
        """How many storages have no copy, for each reason."""
        reasons = (copy.block.missing for key, copy in self._copies.items() if not key.expired())
        return Counter(filter(None, reasons))

    def block_of(self, tensor: Tensor) -> Block:
        """Never touches the device."""
        storage = tensor.untyped_storage()
        copy = self._copies.get(StorageWeakRef(storage))
        if copy and _version(tensor) <= copy.version and copy.block.size == storage.nbytes():
            return copy.block
        missing = "it changed after it was last copied" if copy else NEVER_COPIED
        return Block(str(storage.device), storage.nbytes(), missing=missing if storage.nbytes() else None)

    def refresh(self, tensors: Iterable[Tensor], budget: int, deadline: float) -> None:
        """Copy what has changed, integers and small tensors first. Older copies make room for these."""
        for key in [key for key in self._copies if key.expired()]:
            self._discard(self._copies.pop(key))
        wanted: dict[StorageWeakRef, Tensor] = {}
        for tensor in sorted(tensors, key=lambda one: (one.is_floating_point(), one.untyped_storage().nbytes())):
            key = StorageWeakRef(tensor.untyped_storage())
            wanted.setdefault(key, tensor)
            copy = self._copies.setdefault(key, _Copy(Block("", 0, missing=NEVER_COPIED)))
            copy.version = max(copy.version, _version(tensor))
        fitting = []
        for key, tensor in wanted.items():
            storage, copy = tensor.untyped_storage(), self._copies[key]
            if storage.nbytes() <= budget:
                budget -= storage.nbytes()
                fitting.append((copy, storage))
            else:
                self._leave_out(copy, storage, "it did not fit in the snapshot's memory budget")
        self._evict(wanted, budget)
        self._update(fitting, deadline)

    def close(self) -> None:
        self._copies.clear()
        if self._folder:
            scratch.remove(self._folder)
        self._folder = None

    def _evict(self, wanted: dict[StorageWeakRef, Tensor], room: int) -> None:
        if len(wanted) == len(self._copies):
            return
        others = [copy for key, copy in self._copies.items() if not copy.block.missing and key not in wanted]
        for copy in sorted(others, key=lambda copy: copy.block.size):
            room -= copy.block.size
            if room < 0:
                self._discard(copy, "it did not fit in the snapshot's memory budget")

    def _update(self, pairs: list[tuple[_Copy, UntypedStorage]], deadline: float) -> None:
        sums = checksums([storage for _, storage in pairs])
        stale = [(*pair, value) for pair, value in zip(pairs, sums) if value is None or value != pair[0].checksum]
        for copy, storage, _ in stale:  # first, so that an interrupt leaves no stale copy behind
            self._leave_out(copy, storage, "there was no time to copy it")
        for copy, storage, value in stale:
            try:
                copy.block, copy.checksum = self._download(storage, deadline), value
            except TimeoutError:
                return
            except OSError as error:
                copy.block.missing = f"it could not be copied ({error.strerror or error})"

    def _leave_out(self, copy: _Copy, storage: UntypedStorage, reason: str) -> None:
        self._discard(copy)
        copy.block = Block(str(storage.device), storage.nbytes(), missing=reason)

    def _discard(self, copy: _Copy, reason: str = NEVER_COPIED) -> None:
        if copy.block.path:
            copy.block.path.unlink(missing_ok=True)
        copy.block, copy.checksum = Block(copy.block.device, copy.block.size, missing=reason), None

    def _download(self, storage: UntypedStorage, deadline: float) -> Block:
        if time.monotonic() > deadline:
            raise TimeoutError
        self.downloads += 1
        source, block = as_bytes(storage), Block(str(storage.device), storage.nbytes())
        if block.size < _SMALLEST_FILE:
            block.data = source.cpu().numpy().tobytes()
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
                    file.write(staging[: len(piece)].copy_(piece).numpy().data)
        except BaseException:
            block.path.unlink(missing_ok=True)
            raise
        return block
