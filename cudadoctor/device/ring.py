"""The recorder's ring: which bytes each copy from the device lands in, and when they may be used again."""

from __future__ import annotations

import collections
import mmap
from collections.abc import Callable, Hashable
from typing import Any

_ALIGNMENT = 64
_UNFILLED = bytes.fromhex("a7c3e19b5d3f8d6b")


class Slot:
    """The place of one copy. Until the copy arrives, its last bytes hold a mark."""

    __slots__ = ("end", "is_queued", "launch", "mark", "note", "start", "stream")

    def __init__(self, start: int, end: int, stream: Hashable, launch: Any, note: Any, is_queued: bool) -> None:
        self.start, self.end, self.stream, self.launch, self.note = start, end, stream, launch, note
        self.is_queued = is_queued
        """False for a copy that the host makes itself, whose arrival says nothing about the stream."""
        self.mark = _UNFILLED[: end - start]


class Ring:
    """Slots in the order of their launches. Not thread-safe.

    The host runs on after a fault, so a slot is given up only once it is known not to hold the culprit.
    """

    def __init__(self, memory: mmap.mmap, most_slots: int, is_harmless: Callable[[Slot], bool]) -> None:
        """`is_harmless` looks at the values in a filled slot."""
        self.slots: collections.deque[Slot] = collections.deque()
        self._memory, self._size, self._most_slots = memory, len(memory), most_slots
        self._is_harmless = is_harmless
        self._awaited = 0  # how many of the newest slots have not been seen to be filled

    def reserve(self, size: int, stream: Hashable, launch: Any, note: Any, is_queued: bool) -> Slot | None:
        """A slot for the caller to copy into, or None if no room can be made."""
        start = self._make_room(size)
        if start is None:
            return None
        slot = Slot(start, start + size, stream, launch, note, is_queued)
        self._memory[slot.end - len(slot.mark) : slot.end] = slot.mark
        self.slots.append(slot)
        self._awaited += 1
        return slot

    def is_filled(self, slot: Slot) -> bool:
        return self._memory[slot.end - len(slot.mark) : slot.end] != slot.mark

    def is_crowded(self) -> bool:
        """Whether copies that have yet to arrive may hold half of the ring."""
        slots = self.slots
        awaited = min(self._awaited, len(slots))
        while awaited and self.is_filled(slots[-awaited]):
            awaited -= 1
        self._awaited = awaited
        return awaited > 0 and (slots[-1].end - 1 - slots[-awaited].start) % self._size > self._size // 2

    def _make_room(self, size: int) -> int | None:
        slots = self.slots
        while slots:
            oldest = slots[0]
            if len(slots) < self._most_slots:
                head, tail = oldest.start, -(-slots[-1].end // _ALIGNMENT) * _ALIGNMENT
                if tail + size <= (self._size if head < tail else head):
                    return tail
                if size <= head < tail:
                    return 0
            if not (self._has_passed(oldest) or (self.is_filled(oldest) and self._is_harmless(oldest))):
                return None
            slots.popleft()
        return 0

    def _has_passed(self, slot: Slot) -> bool:
        """Whether the op behind this slot ran without a fault: a later op's copy on its stream has arrived."""
        for later in self.slots:
            if later.launch is not slot.launch and later.is_queued and later.stream == slot.stream:
                return self.is_filled(later)
        return False
