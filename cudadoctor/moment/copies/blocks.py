"""Bulk data, which stays out of the pickles: the bytes behind tensors and arrays."""

from __future__ import annotations

import contextlib
import os
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...objects.buffers import Buffer, as_bytes, bytes_of

CHUNK = 16 << 20
_ROW = 1021  # a prime, so that few reorderings leave every word in its column


def copy_of(owner: Buffer) -> Any:
    """The bytes of something on the host."""
    data = bytes_of(owner)
    if len(data) < 1 << 20:
        return bytes(data)
    import numpy as np

    return np.frombuffer(data, np.uint8).copy()  # in huge pages, which is several times faster


def fingerprint(owner: Buffer) -> int:
    """A number that changes when bytes on the host do. It is several times faster than a CRC of them all."""
    import numpy as np

    data = bytes_of(owner)
    whole = len(data) - len(data) % (8 * _ROW)
    columns = np.frombuffer(data[:whole], np.uint32).reshape(-1, 2 * _ROW).sum(0, np.uint32)
    return zlib.crc32(data[whole:], zlib.crc32(columns.data))


@dataclass(frozen=True, eq=False)
class Block:
    """Bytes that are in `data`, in the file at `path`, or still with their owner; or else `missing` says why not."""

    device: str
    size: int
    data: Any = None
    path: Path | None = None
    owner: Buffer | None = None
    missing: str | None = None
    start: int = 0
    """Where they begin in the file, if that is a save."""

    @classmethod
    def in_file(cls, path: Path, source: Block, on_chunk: Callable[[], None]) -> Block:
        """A copy of `source` in a new file, which lasts for as long as anything holds the block."""
        block = cls(source.device, source.size, path=path)
        remove = weakref.finalize(block, _remove, path, os.getpid())
        try:
            # Written, not mapped: a full disk is then an exception instead of a crash.
            with path.open("wb") as file:
                for chunk in source.chunks():
                    on_chunk()
                    file.write(chunk)
        except BaseException:
            remove()
            raise
        return block

    def why_missing(self) -> str | None:
        try:
            if self.path and self.path.stat().st_size < self.start + self.size:
                return "its temporary copy was cut short"
        except OSError:
            return "its temporary copy was deleted"
        return self.missing

    def chunks(self) -> Iterator[Any]:
        """Its bytes, in chunks. Each is valid only until the next is asked for."""
        if self.path:
            with self.path.open("rb") as file:
                file.seek(self.start)
                yield from (file.read(min(CHUNK, self.size - done)) for done in range(0, self.size, CHUNK))
        elif self.owner is not None and self.device != "cpu":
            yield from _download(self.owner)
        else:
            data = (
                memoryview(self.data if self.data is not None else b"") if self.owner is None else bytes_of(self.owner)
            )
            yield from (data[start : start + CHUNK] for start in range(0, self.size, CHUNK))


def _download(storage: Buffer) -> Iterator[memoryview]:
    import torch

    source = as_bytes(storage)
    staging = torch.empty(min(CHUNK, len(source)), dtype=torch.uint8, device="cpu")
    for start in range(0, len(source), CHUNK):
        piece = source[start : start + CHUNK]
        staging[: len(piece)].copy_(piece)
        yield bytes_of(staging.untyped_storage())[: len(piece)]


def _remove(path: Path, creator: int) -> None:
    if os.getpid() == creator:  # and not a forked child
        with contextlib.suppress(OSError):  # on Windows, a worker may still have it mapped
            path.unlink()
