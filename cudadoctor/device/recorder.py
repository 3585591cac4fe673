"""Copies each checked tensor to the host just ahead of its launch, and names the bad value afterwards.

Stream order puts the copy ahead of the kernel that asserts, and host memory outlives the context.
"""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..advice import Evidence, Layout, explain
from ..report import Finding
from ..rules import Requirement, Rule
from ..rules.calls import Call, call_of
from ..rules.fault import describe, describe_some
from ..rules.sites import Site, site_of
from . import hooks
from .probe import ASSERT, ILLEGAL_ADDRESS, LAUNCH_FAILURE, Sticky, sticky_in
from .ring import Ring

_ALWAYS_COPIED = 4 << 10
_LARGEST_COPY = 512 << 10
_MOST_COUNTERS = 10_000
# The errors that a bad value can cause, by whether its op asserts. On ROCm an assert shows as a launch failure.
_CAN_CAUSE = {True: (ASSERT, LAUNCH_FAILURE), False: (ILLEGAL_ADDRESS, LAUNCH_FAILURE)}


class _Launch:
    """One call of one op."""

    __slots__ = ("count", "rejected", "rule", "site")

    def __init__(self, rule: Rule, site: Site, count: int | None) -> None:
        self.rule, self.site, self.count, self.rejected = rule, site, count, False

    def raised(self, error: Exception) -> None:
        # An ordinary error means that no kernel ran, so these values cannot be the culprit.
        self.rejected = not sticky_in(error)


class _Note(NamedTuple):
    launch: _Launch
    call: Call
    requirement: Requirement
    layout: Layout
    summary_of: torch.dtype | None


def running_site(frame: FrameType | None) -> Site:
    site = site_of(frame)
    if not site.lines and torch._C._current_autograd_node() is not None:
        # An autograd thread has no Python stack. The main thread is waiting in backward().
        return site_of(sys._current_frames().get(threading.main_thread().ident or 0))
    return site


class Recorder:
    def __init__(self) -> None:
        self.notify: Callable[[str], object] = warnings.warn
        self.skipped = 0
        self._ring: Ring | None = None
        self._lock = threading.Lock()
        self._counts: dict[Any, int] = {}

    @property
    def is_on(self) -> bool:
        return hooks.recorder is not None

    def switch(self, on: bool) -> None:
        if on:
            hooks.install()
        hooks.recorder = self._watch if on else None

    def forget(self) -> None:
        """Call when the device is known to be idle and healthy: nothing so far can be the culprit."""
        with self._lock:
            self._counts.clear()
            self.skipped = 0
            if self._ring:
                self._ring.slots.clear()

    def _watch(self, op: Any, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> hooks.Undo | None:
        try:
            if hooks.must_stand_aside():
                return None
            with hooks.unobserved():
                return self._record(op, rule, args, kwargs)
        except torch.OutOfMemoryError:
            self.skipped += 1
        except Exception as error:
            # On a dead context the user's own op is about to say so.
            if not sticky_in(error):
                self.switch(False)
                self.notify(f"The recorder has turned itself off after an error of its own: {error}")
        return None

    def _record(self, op: Any, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> hooks.Undo | None:
        checks = rule.checks(args, kwargs)
        if not checks:
            return None
        frame = sys._getframe(2).f_back
        site = running_site(frame)
        device = next(tensor for tensor in (checks[0][0], *args) if getattr(tensor, "is_cuda", False)).get_device()
        stream = device, torch._C._cuda_getCurrentRawStream(device)
        with self._lock:
            ring = self._ring = self._ring or Ring()
            launch = _Launch(rule, site, self._count(rule, site, frame))
            for check in checks:
                tensor, requirement = check
                size = tensor.nbytes
                whole = size <= _ALWAYS_COPIED or (size <= _LARGEST_COPY and not ring.is_crowded())
                call = call_of(op, rule, args, check, frame)
                note = _Note(launch, call, requirement, Layout.of(tensor), None if whole else tensor.dtype)
                tensor = tensor.detach() if tensor.requires_grad else tensor
                # A host index arrives at once, which says nothing about its stream.
                sent = ring.send(tensor if whole else _summary(tensor, requirement), stream, note, tensor.is_cuda)
                self.skipped += sent is None
        return launch.raised

    def _count(self, rule: Rule, site: Site, frame: FrameType | None) -> int | None:
        """How often this line has reached this op by this route."""
        key = rule, site.route, frame and frame.f_lasti
        if key not in self._counts and len(self._counts) >= _MOST_COUNTERS:
            return None
        count = self._counts[key] = self._counts.get(key, 0) + 1
        return count

    def culprits(self, death: Sticky) -> list[Finding]:
        """The first bad value on each stream, in the order of their launches."""
        ring = self._ring
        if ring is None:
            return []
        findings: dict[Any, Finding] = {}
        with self._lock, hooks.unobserved():
            for slot in ring.slots:
                launch: _Launch = slot.note.launch
                eligible = death.code in _CAN_CAUSE[launch.rule.asserts] and not launch.rejected
                is_first = eligible and slot.stream not in findings and ring.is_filled(slot)
                if is_first and (finding := _examine(slot.note, ring.read(slot))):
                    findings[slot.stream] = finding
        return list(findings.values())


def _summary(tensor: Tensor, requirement: Requirement) -> Tensor:
    """The number of bad values, and the place and value of the first, worked out on the device."""
    bad = requirement.violations(tensor).reshape(-1)
    first = bad.view(torch.uint8).argmax()
    value = tensor.take(first)
    bits = value.double().view(torch.int64) if value.is_floating_point() else value.long()
    return torch.stack([bad.count_nonzero(), first, bits])


def _examine(note: _Note, recorded: Tensor) -> Finding | None:
    launch, call, requirement, layout, summary_of = note
    values = None
    if summary_of is None:
        if requirement.holds(recorded):
            return None
        values = recorded
        finding = describe(call, requirement, launch.site, values)
    else:
        count, first, value = recorded.tolist()
        if not count:
            return None
        value = recorded.view(torch.float64)[2].item() if summary_of.is_floating_point else value
        finding = describe_some(call, requirement, launch.site, [first], [value], count)
    finding.call = launch.count
    explain(Evidence(finding, launch.site, (), requirement, layout, values, readable=lambda one: one.is_cpu))
    return finding


RECORDER = Recorder()
