"""Bulk data, which stays out of the pickles: the bytes behind tensors and arrays."""

from __future__ import annotations

import ctypes
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import UntypedStorage

CHUNK = 16 << 20
MOST_COPIED = 64 << 20
MOST_CHECKSUMMED = 256 << 20

Owner = Any
"""A storage or a NumPy array."""


def address_of(owner: Owner) -> tuple[int, int]:
    if not isinstance(owner, UntypedStorage):
        return owner.__array_interface__["data"][0], owner.nbytes
    return owner.data_ptr(), owner.nbytes()


def bytes_of(owner: Owner) -> memoryview:
    """Valid while `owner` lives. `Tensor.numpy()` would leave the user's storage unresizable."""
    address, size = address_of(owner)
    return memoryview((ctypes.c_char * size).from_address(address) if size else b"").cast("B")


@dataclass(eq=False)
class Block:
    """Its bytes are in `data`, in the file at `path` or `borrowed`; or else `missing` says why not."""

    device: str
    size: int
    data: bytes | None = None
    path: Path | None = None
    borrowed: Callable[[], Owner | None] | None = None
    checksum: int | None = None
    missing: str | None = None

    def why_missing(self) -> str | None:
        if self.borrowed and ((owner := self.borrowed()) is None or address_of(owner)[1] != self.size):
            return "the cell freed it"
        return self.missing

    def change(self) -> str | None:
        """How borrowed bytes may differ from what they were."""
        if not self.borrowed or (owner := self.borrowed()) is None:
            return None
        if self.checksum is None:
            return "may have been changed in place"
        return "was changed in place" if zlib.crc32(bytes_of(owner)) != self.checksum else None

    def chunks(self) -> Iterator[Any]:
        if self.path:
            with self.path.open("rb") as file:
                yield from iter(lambda: file.read(CHUNK), b"")
            return
        owner = self.borrowed and self.borrowed()
        data = memoryview(self.data or b"") if owner is None else bytes_of(owner)
        yield from (data[start : start + CHUNK] for start in range(0, self.size, CHUNK))


@dataclass(eq=False)
class Span:
    """One storage or array, as a part of a block."""

    owner: weakref.ref[Any]
    variable: str
    size: int
    block: Block | None = None
    offset: int = 0


def keep_on_host(spans: list[tuple[Span, Owner]], budget: int, will_change: bool, may_hold: bool) -> None:
    """Give each span a block. The smallest are copied if a cell is about to run, and the rest are borrowed."""
    blocks: list[tuple[Block, Owner]] = []
    start = end = 0
    for (address, size), span, owner in sorted(
        ((address_of(owner), span, owner) for span, owner in spans), key=lambda one: (one[0][0], -one[0][1])
    ):
        if not (blocks and size and address + size <= end):  # else it aliases the one before, as `from_numpy` does
            blocks.append((Block("cpu", size), owner))
            start, end = address, address + size
        span.block, span.offset = blocks[-1][0], address - start
    total = 0
    for block, owner in sorted(blocks, key=lambda one: one[0].size):
        total += block.size
        if will_change and total <= min(MOST_COPIED, budget):
            block.data = bytes(bytes_of(owner))
            continue
        if will_change and total <= MOST_CHECKSUMMED:
            block.checksum = zlib.crc32(bytes_of(owner))
        if may_hold and total <= budget:
            block.borrowed = lambda owner=owner: owner  # type: ignore[misc]
        else:
            block.borrowed = weakref.ref(owner)
