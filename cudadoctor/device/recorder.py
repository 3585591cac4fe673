"""Copies each checked tensor to the host just ahead of its launch, and names the bad value afterwards.

Stream order puts the copy ahead of the kernel that asserts, and host memory outlives the context.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..advice import Evidence, Layout, explain
from ..own_errors import hide
from ..program import Program
from ..render.terminal import notice
from ..report import Finding
from ..rules import Check, Requirement, Rule
from ..rules.calls import Call, call_of
from ..rules.fault import finding_in_summary, finding_in_values
from ..rules.pieces import compact
from ..rules.sites import Site, site_of
from ..rules.summary import SUMMARY_BYTES, count_illegal, read_summary, summarize
from . import hooks
from .pinned import PinnedMemory
from .probe import ASSERT, ILLEGAL_ADDRESS, LAUNCH_FAILURE, Sticky, sticky_in
from .ranks import own_rank
from .ring import Ring, Slot

RING_BYTES = 16 << 20
_MOST_SLOTS = 4096
_LARGEST_COPY = 512 << 10
_MOST_COUNTERS = 10_000
# The errors that a bad value can cause, by whether its op asserts. On ROCm an assert shows as a launch failure.
_CAN_CAUSE = {True: (ASSERT, LAUNCH_FAILURE), False: (ILLEGAL_ADDRESS, LAUNCH_FAILURE)}


class _Launch:
    """One call of one op."""

    __slots__ = ("count", "device", "rejected", "rule", "site")

    def __init__(self, rule: Rule, site: Site, count: int | None, device: int) -> None:
        self.rule, self.site, self.count, self.device, self.rejected = rule, site, count, device, False

    def raised(self, error: Exception) -> None:
        # An ordinary error means that no kernel ran, so these values cannot be the culprit.
        self.rejected = not sticky_in(error)


class _Note(NamedTuple):
    """What a slot's bytes mean."""

    call: Call
    requirement: Requirement
    layout: Layout
    dtype: torch.dtype
    compact_shape: Sequence[int]
    is_summary: bool


def running_site(frame: FrameType | None, program: Program) -> Site:
    site = site_of(frame, program)
    if not site.lines and torch._C._current_autograd_node() is not None:
        # An autograd thread has no Python stack. The main thread is waiting in backward().
        return site_of(sys._current_frames().get(threading.main_thread().ident or 0), program)
    return site


class Recorder:
    """Keeps a copy of the checked tensors of recent ops."""

    _memory: PinnedMemory

    def __init__(self, program: Program, notify: Callable[[str], object] = notice) -> None:
        """Its memory is never freed, so make one for the life of the process."""
        self.program, self._notify = program, notify
        self.is_on, self.skipped = False, 0
        self.ring: Ring | None = None
        self._lock = threading.RLock()  # the first sight of a dead context may be a copy of our own
        self._counts: dict[Any, int] = {}

    def switch(self, on: bool) -> None:
        if on and not self.is_on:
            hooks.attach(self._watch, is_guard=False)
        elif not on:
            hooks.detach(self._watch)
        self.is_on = on

    def forget(self) -> None:
        """Drops what was recorded.

        Call it when the device is idle and healthy, so that none of it can be the culprit.
        """
        with self._lock:
            self._counts.clear()
            self.skipped = 0
            if self.ring:
                self.ring.slots.clear()

    def _watch(
        self, op: Any, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None
    ) -> hooks.OnError | None:
        try:
            if hooks.must_stand_aside():
                return None
            with hooks.unobserved():
                if not (checks := rule.checks(args, kwargs)):
                    return None
                site, stream = running_site(caller, self.program), _stream_of(checks[0][0], args)
                with self._lock:
                    launch = _Launch(rule, site, self._count(rule, site, caller), device=stream[0])
                    for check in checks:
                        self._record(launch, stream, call_of(op, rule, args, check, caller), check)
                return launch.raised
        except torch.OutOfMemoryError:
            self.skipped += 1
        except Exception as error:
            # On a dead context the user's own op is about to say so.
            if not sticky_in(error):
                hide(error)
                self.switch(on=False)
                self._notify(f"The recorder has turned itself off after an error of its own: {error}")
        return None

    def _count(self, rule: Rule, site: Site, frame: FrameType | None) -> int | None:
        """How often this line has reached this op by this route."""
        key = rule, site.route, frame and frame.f_lasti
        count = self._counts.get(key, 0) + 1
        if count == 1 and len(self._counts) >= _MOST_COUNTERS:
            return None
        self._counts[key] = count
        return count

    def _record(self, launch: _Launch, stream: tuple[int, int], call: Call, check: Check) -> None:
        tensor, requirement = check
        ring, values, is_cuda = self.ring or self._new_ring(), compact(tensor), tensor.is_cuda
        if values.requires_grad:
            values = values.detach()
        if not is_cuda and requirement.holds(values):
            return  # an index on the CPU can be checked at once
        size, shape = values.nbytes, values.shape
        is_summary = size > _LARGEST_COPY or (size > SUMMARY_BYTES and ring.is_crowded())
        note = _Note(call, requirement, Layout.of(tensor), values.dtype, shape, is_summary)
        if is_summary:
            values = summarize(values, requirement)
            size, shape = values.nbytes, values.shape
        if slot := ring.reserve(size, stream, launch, note, is_cuda):
            self._memory.view(slot.start, values.dtype, shape).copy_(values, non_blocking=True)
        else:
            self.skipped += 1

    def _new_ring(self) -> Ring:
        self._memory = PinnedMemory(RING_BYTES)
        self.ring = Ring(self._memory.bytes, _MOST_SLOTS, lambda slot: not self._is_suspect(slot))
        return self.ring

    def culprits(self, death: Sticky, frames: Sequence[FrameType] = ()) -> list[Finding]:
        """The first bad value on each stream, in the order of their launches."""
        findings: dict[Any, Finding] = {}
        with self._lock, hooks.unobserved():
            for slot in self.ring.slots if self.ring else ():
                may_be_first = slot.stream not in findings and death.code in _CAN_CAUSE[slot.launch.rule.asserts]
                if may_be_first and self.ring and self.ring.is_filled(slot) and self._is_suspect(slot):
                    findings[slot.stream] = _finding(slot, self._read(slot), frames)
        return list(findings.values())

    def newest_suspect(self) -> object | None:
        """The launch that was the last to arrive on its stream, if that had a bad value. It makes no CUDA call."""
        newest: dict[Any, _Launch] = {}
        with self._lock, hooks.unobserved():
            for slot in reversed(self.ring.slots) if self.ring else ():
                may_be_newest = newest.get(slot.stream, slot.launch) is slot.launch
                if may_be_newest and self.ring and self.ring.is_filled(slot):
                    newest[slot.stream] = slot.launch
                    if self._is_suspect(slot):
                        return slot.launch
        return None

    def _is_suspect(self, slot: Slot) -> bool:
        """Whether a filled slot shows an illegal value that went into a kernel."""
        note: _Note = slot.note
        if slot.launch.rejected:
            return False
        if note.is_summary:
            return count_illegal(self._read(slot)) > 0
        return not note.requirement.holds(self._read(slot))

    def _read(self, slot: Slot) -> Tensor:
        note: _Note = slot.note
        if note.is_summary:
            return self._memory.view(slot.start, torch.int64, (SUMMARY_BYTES // 8,)).clone()
        return self._memory.view(slot.start, note.dtype, note.compact_shape).clone()


def _stream_of(checked: Tensor, args: tuple[Any, ...]) -> tuple[int, int]:
    """The device and the stream that the op is about to be launched on."""
    device = device_of(checked, args)
    return device, torch._C._cuda_getCurrentRawStream(device)


def device_of(checked: Tensor, args: tuple[Any, ...]) -> int:
    """The GPU of an op, whose index may be on the CPU."""
    device = checked.get_device()
    return device if device >= 0 else next(arg for arg in args if getattr(arg, "is_cuda", False)).get_device()


def _finding(slot: Slot, recorded: Tensor, running: Sequence[FrameType]) -> Finding:
    launch, note = slot.launch, slot.note
    frames = [frame for frame in running if any(frame.f_code is line.code for line in launch.site.lines)]
    call, requirement, layout = note.call, note.requirement, note.layout
    values = tally = None
    if note.is_summary:
        summary = read_summary(recorded, note.dtype, requirement, note.compact_shape, layout.shape)
        finding, tally = finding_in_summary(call, requirement, launch.site, summary), summary.tally
    else:
        values = recorded.expand(layout.shape)
        finding = finding_in_values(call, requirement, launch.site, values)
    finding.call, finding.rank, finding.device = launch.count, own_rank(), f"cuda:{launch.device}"
    explain(Evidence(finding, launch.site, frames, requirement, layout, values, tally, readable=lambda one: one.is_cpu))
    return finding
