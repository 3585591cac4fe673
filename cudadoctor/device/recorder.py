"""Copies each checked tensor to the host just ahead of its launch, and names the bad value afterwards.

Stream order puts the copy ahead of the kernel that asserts, and host memory outlives the context.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..batches import notes
from ..own_errors import hide
from ..program import Program
from ..render.terminal import notice
from ..rules import Requirement, Rule
from ..rules.calls import call_of, needs_its_frames
from ..rules.pieces import compact
from ..rules.summary import SUMMARY_BYTES, summarize
from . import hooks
from .callers import Callers
from .pinned import PinnedMemory
from .probe import ASSERT, ILLEGAL_ADDRESS, LAUNCH_FAILURE, Sticky, sticky_in
from .records import Copy, Culprit, Launch, culprit_in, is_suspect
from .ring import Ring, Slot

RING_BYTES = 16 << 20
_MOST_SLOTS = 4096
_LARGEST_COPY = 2 << 20
_MOST_CHECKS = 2  # of one op
# The errors that a bad value can cause, by whether its op asserts. On ROCm an assert shows as a launch failure.
_CAN_CAUSE = {True: (ASSERT, LAUNCH_FAILURE), False: (ILLEGAL_ADDRESS, LAUNCH_FAILURE)}


class Recorder:
    """Keeps a copy of the checked tensors of recent ops, with the raw facts that `records.py` explains."""

    _memory: PinnedMemory

    def __init__(self, program: Program, notify: Callable[[str], object] = notice) -> None:
        """Its memory is never freed, so make one for the life of the process."""
        self.program, self._notify = program, notify
        self.is_on, self.skipped = False, 0
        self.ring: Ring | None = None
        self._lock = threading.RLock()  # the first sight of a dead context may be a copy of our own
        self._callers = Callers(program)

    def switch(self, on: bool) -> None:
        if on and not self.is_on:
            hooks.attach(self._watch, is_guard=False)
        elif not on:
            hooks.detach(self._watch)
        notes.switch(self, on, self._may_have_failed)
        self.is_on = on

    def forget(self) -> None:
        """Drops what was recorded.

        Call it when the device is idle and healthy, so that none of it can be the culprit.
        """
        with self._lock:
            self._callers.forget()
            notes.forget()
            self.skipped = 0
            if self.ring:
                self.ring.slots.clear()

    def _watch(
        self, op: Any, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None
    ) -> hooks.OnError | None:
        try:
            if hooks.must_stand_aside():
                return None
            with hooks.unobserved(), self._lock:
                ring = self.ring or self._new_ring()
                checks: Sequence[tuple[Tensor, Requirement | None]]
                if rule.needs_only_its_input and _can_copy(args[0].nbytes, ring) and args[0].numel():
                    checks = ((args[0], None),)
                elif not (checks := rule.checks(args, kwargs)):
                    return None
                device = device_of(checks[0][0], args)
                stream = device, torch._C._cuda_getCurrentRawStream(device)
                launch = Launch(op, rule, *self._callers.note(rule, caller), device, notes.serial)
                for check in checks:
                    call = call_of(op, rule, args, check, caller) if needs_its_frames(op, rule) else None  # type: ignore[arg-type]
                    self._record(ring, stream, launch, call, *check)
                return functools.partial(self._note_error, launch)
        except torch.OutOfMemoryError:
            self.skipped += 1
        except Exception as error:
            # On a dead context the user's own op is about to say so.
            if not sticky_in(error):
                hide(error)
                self.switch(on=False)
                self._notify(f"The recorder has turned itself off after an error of its own: {error}")
        return None

    def _record(
        self, ring: Ring, stream: Any, launch: Launch, call: Any, tensor: Tensor, requirement: Requirement | None
    ) -> None:
        strides, is_cuda = tensor.stride(), tensor.is_cuda
        values = compact(tensor) if 0 in strides else tensor
        if values.requires_grad:
            values = values.detach()
        if requirement and not is_cuda and requirement.holds(values):
            return  # an index on the CPU can be checked at once
        size, dtype, shape = values.nbytes, values.dtype, values.shape
        is_summary = requirement is not None and not _can_copy(size, ring)
        place = weakref.ref(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, strides
        copy = Copy(requirement, call, place, dtype, shape, is_summary)
        if requirement and is_summary:
            values = summarize(values, requirement)
            size, dtype, shape = values.nbytes, values.dtype, values.shape
        if slot := ring.reserve(size, stream, launch, copy, is_cuda):
            self._memory.view(slot.start, dtype, shape).copy_(values, True)
        else:
            self.skipped += 1

    def _note_error(self, launch: Launch, error: Exception) -> None:
        """An ordinary error means that no kernel ran, so these values cannot be the culprit."""
        with self._lock:
            for slot in self.ring.slots if self.ring and not sticky_in(error) else ():
                if slot.launch is launch:
                    slot.note = None

    def _new_ring(self) -> Ring:
        self._memory = PinnedMemory(RING_BYTES)
        self.ring = Ring(self._memory.bytes, _MOST_SLOTS, lambda slot: not self._is_suspect(slot))
        return self.ring

    def culprits(self, death: Sticky, frames: Sequence[FrameType] = ()) -> list[Culprit]:
        """The first bad value on each stream, in the order of their launches."""
        found: dict[Any, Culprit] = {}
        with self._lock, hooks.unobserved():
            for slot in self.ring.slots if self.ring else ():
                may_be_first = slot.stream not in found and death.code in _CAN_CAUSE[slot.launch.rule.asserts]
                if may_be_first and self.ring and self.ring.is_filled(slot) and self._is_suspect(slot):
                    found[slot.stream] = culprit_in(slot.launch, slot.note, self._read(slot), frames)
        return list(found.values())

    def newest_suspect(self) -> object | None:
        """The launch that was the last to arrive on its stream, if that had a bad value. It makes no CUDA call."""
        newest: dict[Any, Launch] = {}
        with self._lock, hooks.unobserved():
            for slot in reversed(self.ring.slots) if self.ring else ():
                may_be_newest = newest.get(slot.stream, slot.launch) is slot.launch
                if may_be_newest and self.ring and self.ring.is_filled(slot):
                    newest[slot.stream] = slot.launch
                    if self._is_suspect(slot):
                        return slot.launch
        return None

    def _may_have_failed(self) -> bool:
        """A quick guess, for whenever an iterator is freed. It never waits, and looks only at the newest copies."""
        if not (self.ring and self._lock.acquire(blocking=False)):
            return False
        try:
            with hooks.unobserved(), torch._C._DisableTorchDispatch():
                arrived = filter(self.ring.is_filled, reversed(self.ring.slots))
                return any(map(self._is_suspect, itertools.islice(arrived, _MOST_CHECKS)))
        finally:
            self._lock.release()

    def _is_suspect(self, slot: Slot) -> bool:
        """Whether a filled slot shows an illegal value that went into a kernel."""
        return slot.note is not None and is_suspect(slot.launch, slot.note, self._read(slot))

    def _read(self, slot: Slot) -> Tensor:
        copy: Copy = slot.note
        if copy.is_summary:
            return self._memory.view(slot.start, torch.int64, (SUMMARY_BYTES // 8,)).clone()
        return self._memory.view(slot.start, copy.dtype, copy.compact_shape).clone()


def _can_copy(size: int, ring: Ring) -> bool:
    """Whether this many bytes are copied as they are, and not summarized."""
    return size <= SUMMARY_BYTES or (size <= _LARGEST_COPY and not ring.is_crowded())


def device_of(checked: Tensor, args: tuple[Any, ...]) -> int:
    """The GPU of an op, whose index may be on the CPU."""
    device = checked.get_device()
    return device if device >= 0 else next(arg for arg in args if getattr(arg, "is_cuda", False)).get_device()
