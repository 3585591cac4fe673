"""Host memory that copies from the device land in, and that outlives the context."""

from __future__ import annotations

import collections
import mmap
from typing import Any

import torch
from torch import Tensor

RING_BYTES = 16 << 20
MOST_SLOTS = 4096
_ALIGNMENT = 64
_UNFILLED = bytes.fromhex("a7c3e19b5d3f8d6b")


class Slot:
    __slots__ = ("dtype", "end", "mark", "note", "queued", "start", "stream")

    def __init__(self, start: int, end: int, dtype: torch.dtype, stream: Any, note: Any, queued: bool) -> None:
        self.start, self.end, self.dtype, self.stream, self.note = start, end, dtype, stream, note
        self.queued = queued
        self.mark = _UNFILLED[: end - start]


class Ring:
    """Slots in the order of their launches. Not thread-safe."""

    def __init__(self) -> None:
        # Our own shared mapping, never freed: freeing torch's pinned blocks after a fault aborts the
        # process, and private pages can part from the GPU's view of them after a fork.
        self._memory = mmap.mmap(-1, RING_BYTES)
        whole = torch.frombuffer(self._memory, dtype=torch.uint8)
        portable = 1
        if error := int(torch.cuda.cudart().cudaHostRegister(whole.data_ptr(), RING_BYTES, portable)):
            _swallow_last_error()
            raise RuntimeError(f"host memory could not be pinned (CUDA error {error})")
        self._storage = whole.untyped_storage()
        self._typed: dict[torch.dtype, Tensor] = {}
        self.slots: collections.deque[Slot] = collections.deque()

    def send(self, tensor: Tensor, stream: Any, note: Any, queued: bool) -> Slot | None:
        """Queue a copy of `tensor`, without waiting. None if no room can be made."""
        size = tensor.nbytes
        start = self._make_room(size, stream)
        if start is None:
            return None
        slot = Slot(start, start + size, tensor.dtype, stream, note, queued)
        self._memory[slot.end - len(slot.mark) : slot.end] = slot.mark
        self.slots.append(slot)
        self._view(slot, tensor.shape).copy_(tensor, non_blocking=True)
        return slot

    def is_filled(self, slot: Slot) -> bool:
        return self._memory[slot.end - len(slot.mark) : slot.end] != slot.mark

    def read(self, slot: Slot) -> Tensor:
        return self._view(slot, ((slot.end - slot.start) // slot.dtype.itemsize,)).clone()

    def is_crowded(self) -> bool:
        """Whether copies that have yet to arrive may hold half of the ring."""
        if not self.slots:
            return False
        end, waiting = self.slots[-1].end, 0
        for slot in reversed(self.slots):
            if self.is_filled(slot):
                break
            waiting = (end - slot.start) % RING_BYTES
        return waiting > RING_BYTES // 2

    def _view(self, slot: Slot, shape: Any) -> Tensor:
        typed = self._typed.get(slot.dtype)
        if typed is None:
            with torch.inference_mode(False):
                typed = torch.empty(0, dtype=slot.dtype, device="cpu").set_(self._storage)
            self._typed[slot.dtype] = typed
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step)
            step *= size
        return typed.as_strided(shape, strides[::-1], slot.start // slot.dtype.itemsize)

    def _make_room(self, size: int, stream: Any) -> int | None:
        slots = self.slots
        while slots:
            head, tail = slots[0].start, -(-slots[-1].end // _ALIGNMENT) * _ALIGNMENT
            if len(slots) < MOST_SLOTS:
                if tail + size <= (RING_BYTES if head < tail else head):
                    return tail
                if size <= head < tail:
                    return 0
            oldest = slots[0]
            if not (self._has_passed(oldest) or (oldest.stream != stream and _is_idle(oldest.stream))):
                return None  # the host runs on after a fault, and must not overwrite the culprit
            slots.popleft()
        return 0

    def _has_passed(self, slot: Slot) -> bool:
        """Whether the op behind this slot ran without a fault: a later op's copy on its stream arrived."""
        for later in self.slots:
            if later.queued and later.stream == slot.stream and later.note.launch is not slot.note.launch:
                return self.is_filled(later)
        return False


def _is_idle(stream: Any) -> bool:
    """For a stream that has gone quiet, whose last slot would otherwise block the ring for good."""
    device, handle = stream
    try:
        if handle:
            return torch.cuda.ExternalStream(handle, device).query()
        return torch.cuda.default_stream(device).query()
    except RuntimeError:
        return False


def _swallow_last_error() -> None:
    """A failed registration leaves its error for the next launch, which must not be the user's."""
    try:
        torch.zeros(1, device="cuda").add_(1)
    except RuntimeError:
        return
