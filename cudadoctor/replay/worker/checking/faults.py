"""Applies the rules in a replay, and turns a violation into the pass's finding."""

from __future__ import annotations

import collections
import sys
from typing import Any, NamedTuple

from torch import Tensor

from ....advice import Evidence, Layout
from ....program import OUR_FOLDER, Program, stack
from ....remarks import Topic
from ....rules import Requirement
from ....rules.calls import call_of
from ....rules.fault import finding_in_values
from ....rules.sites import TORCH_FOLDER, site_of
from ...job import SCAN, TRACE
from ..census import Scanning, Trace
from ..cuda import marks
from ..cuda.marks import is_real
from ..current import PASS
from ..following import sizes
from ..loaders import RECENT
from ..operators import Operator
from . import reporting, training
from .origins import ORIGINS
from .placeholders import ASSUMED_FINITE
from .reporting import Fault
from .window import WINDOW

_INDEX_ARGUMENTS = ("index", "indices", "target")
_calls: collections.Counter[Any] = collections.Counter()
_ranges: dict[Any, Requirement | None] = {}
_surveys: dict[Any, Scanning] = {}  # by its route, the fault past which the scan is going on
_raised: collections.deque[tuple[BaseException, Raised]] = collections.deque(maxlen=4)


def check(info: Operator, args: Any, kwargs: Any, is_fatal: bool) -> Fault | None:
    """Reports a fault on the GPU. One on the host is only returned: the CPU raises, and the cell may catch that."""
    assert info.rule
    frame = sys._getframe(1)
    checks = info.rule.checks(args, kwargs)
    if not checks:
        return None
    site = site_of(frame, Program.main())
    caller = next(one for one in stack(frame) if not one.f_code.co_filename.startswith((OUR_FOLDER, TORCH_FOLDER)))
    route = info.rule, site.route, caller.f_lasti
    _calls[route] += 1
    WINDOW.note_call(_calls[route], site)
    checked = False
    for number, (tensor, requirement) in enumerate(checks):
        own = _marks_of(tensor, info, args, kwargs, requirement.argument)
        if own.unknown is not None:
            PASS.unchecked |= own.unknown
            if PASS.method == SCAN and not tensor.is_floating_point():
                PASS.stop(Topic.VALUES_NEEDED(names=sorted(own.unknown)))
            continue
        checked = True
        if _ranges.setdefault((route, number), requirement) != requirement:
            _ranges[route, number] = None
        if requirement.holds(tensor):
            if RECENT:
                RECENT[-1].epoch.passed[info.rule, requirement] += 1
            continue
        if own.drawn_by == ASSUMED_FINITE:
            PASS.stop(Topic.VALUES_NEEDED(names=[]))
        values, view = tensor.detach(), reporting.view_of(tensor)
        if _surveys:
            if route in _surveys and view:
                _surveys[route].note_fault(Trace(view, values, requirement, list(RECENT)))
            return Fault(None)
        finding = finding_in_values(
            call_of(info.op, info.rule, args, (tensor, requirement), frame), requirement, site, values
        )
        finding.call, finding.forward_line = _calls[route], training.forward_line()
        is_traced = PASS.method == TRACE and finding.kind == "nonfinite"
        finding.origin = ORIGINS.origin_of(tensor) if is_traced else None
        evidence = Evidence(
            finding, site, list(stack(frame)), requirement, Layout.of(tensor), values, is_replay=True, readable=is_real
        )
        evidence.replayed = PASS.job.cells
        if finding.kind == "index" and not evidence.is_about_lengths:
            evidence.size_origin = sizes.limit_origin(info, args, tensor, evidence.size)
        arrival = ORIGINS.arrival_of(tensor) if is_traced else None
        fault = Fault(
            evidence, own.drawn_by, (info.rule, requirement), _ranges[route, number] is not None, view, arrival
        )
        if is_fatal or not info.rule.asserts or requirement.ascending:
            _surveys[route] = reporting.report(fault, can_go_on=True)
            return Fault(None)
        return fault
    PASS.checked[info.rule.name] += 1 if checked else 0
    return None


def _marks_of(tensor: Tensor, info: Operator, args: Any, kwargs: Any, argument: str) -> marks.Marks:
    """What a rule computes for itself has no marks, so it takes those of the argument that it came from."""
    if not any(tensor is one for one in marks.tensors_in((*args, *kwargs.values()))):
        tensor = args[info.arguments.index(argument) if argument in info.arguments else 0]
    return marks.of(tensor)


def remember(error: Exception, info: Operator, args: Any, kwargs: Any, on_gpu: bool, fault: Fault | None) -> None:
    """Keeps what is needed to explain an op's error, should the cell not catch it."""
    floats = [
        tensor
        for name, arg in zip(info.arguments, args)
        if info.rule and name in _INDEX_ARGUMENTS and info.rule.name != "binary_cross_entropy"
        for tensor in marks.tensors_in([arg])
        if tensor.is_floating_point()
    ]
    _raised.append((error, Raised(info, args, kwargs, on_gpu, fault, floats[0] if floats else None)))


def behind(error: BaseException) -> Raised:
    return next((raised for own, raised in _raised if own is error), Raised())


class Raised(NamedTuple):
    """What is known of the op that raised an error."""

    info: Operator | None = None
    args: Any = ()
    kwargs: Any = None
    was_on_gpu: bool = False
    fault: Fault | None = None
    float_index: Tensor | None = None

    @property
    def op(self) -> str | None:
        return self.info.name.strip("_") if self.info else None
