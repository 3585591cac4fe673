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
from typing import Any, cast

import torch
from torch import Tensor

from ..batches import notes
from ..own_errors import hide
from ..program import Program
from ..render.terminal import notice
from ..rules import Check, Requirement, Rule
from ..rules.calls import NEED_THEIR_FRAMES, call_of
from ..rules.pieces import compact
from ..rules.summary import SUMMARY_BYTES, summarize
from . import hooks
from .callers import Callers
from .pinned import PinnedMemory
from .probe import ASSERT, ILLEGAL_ADDRESS, LAUNCH_FAILURE, Sticky, sticky_in
from .records import Copy, Culprit, Demand, Launch, culprit_in, is_suspect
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
                launch: object
                tensor = None if rule.reads is None else args[rule.reads]
                if tensor is not None and tensor.is_cuda and self._can_copy(tensor.nbytes):
                    device = tensor.get_device()
                    launch = op, rule, self._callers.note(rule, caller), device, notes.serial
                    call = call_of(op, rule, args, tensor, None, caller) if op in NEED_THEIR_FRAMES else None
                    facts = [arg.shape if isinstance(arg, Tensor) else arg for arg in args[: rule.positional]]
                    self._record(device, launch, call, tensor, facts)
                elif checks := rule.checks(args, kwargs):
                    launch = self._record_checks(op, rule, args, checks, caller)
                else:
                    return None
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

    def _record_checks(
        self, op: Any, rule: Rule, args: tuple[Any, ...], checks: list[Check], caller: FrameType | None
    ) -> object:
        """Records an op whose rule had to be applied at once, and gives its launch."""
        device = device_of(checks[0][0], args)
        launch = op, rule, self._callers.note(rule, caller), device, notes.serial
        for tensor, requirement in checks:
            if tensor.is_cuda or not requirement.holds(tensor.detach()):  # an index on the CPU can be checked at once
                call = call_of(op, rule, args, tensor, requirement, caller) if op in NEED_THEIR_FRAMES else None
                self._record(device, launch, call, tensor, requirement)
        return launch

    def _record(self, device: int, launch: Any, call: Any, tensor: Tensor, demand: Demand) -> None:
        """`launch` and the slot's note are plain tuples with the fields of `Launch` and `Copy`, to be quick to make."""
        values, shape, strides = tensor, tensor.shape, tensor.stride()
        layout = weakref.ref(tensor.untyped_storage()), tensor.storage_offset(), shape, strides
        if 0 in strides or tensor.requires_grad:
            values = compact(tensor.detach())
            shape = values.shape
        size, dtype = values.nbytes, values.dtype
        is_summary = isinstance(demand, Requirement) and not self._can_copy(size)
        copy = demand, call, layout, dtype, shape, is_summary
        if is_summary:
            values = summarize(values, cast(Requirement, demand))
            size, dtype, shape = values.nbytes, values.dtype, values.shape
        stream = device, torch._C._cuda_getCurrentRawStream(device)
        if slot := (self.ring or self._new_ring()).reserve(size, stream, launch, copy, values.is_cuda):
            self._memory.view(slot.start, dtype, shape).copy_(values, True)
        else:
            self.skipped += 1

    def _can_copy(self, size: int) -> bool:
        """Whether this many bytes are copied as they are, and not summarized."""
        if size <= SUMMARY_BYTES:
            return size > 0
        return size <= _LARGEST_COPY and not (self.ring and self.ring.is_crowded())

    def _note_error(self, launch: object, error: Exception) -> None:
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
                launch = Launch(*slot.launch)
                may_be_first = slot.stream not in found and death.code in _CAN_CAUSE[launch.rule.asserts]
                if may_be_first and self.ring and self.ring.is_filled(slot) and self._is_suspect(slot):
                    found[slot.stream] = culprit_in(launch, Copy(*slot.note), self._read(slot), frames)
        return list(found.values())

    def newest_suspect(self) -> object | None:
        """The launch that was the last to arrive on its stream, if that had a bad value. It makes no CUDA call."""
        newest: dict[Any, object] = {}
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
        return slot.note is not None and is_suspect(Launch(*slot.launch), Copy(*slot.note), self._read(slot))

    def _read(self, slot: Slot) -> Tensor:
        copy = Copy(*slot.note)
        if copy.is_summary:
            return self._memory.view(slot.start, torch.int64, (SUMMARY_BYTES // 8,)).clone()
        return self._memory.view(slot.start, copy.dtype, copy.compact_shape).clone()


def device_of(checked: Tensor, args: tuple[Any, ...]) -> int:
    """The GPU of an op, whose index may be on the CPU."""
    device = checked.get_device()
    return device if device >= 0 else next(arg for arg in args if getattr(arg, "is_cuda", False)).get_device()
