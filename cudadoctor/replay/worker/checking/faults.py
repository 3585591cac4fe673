"""Applies the rules in a replay, and turns a violation into the pass's finding."""

from __future__ import annotations

import collections
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ....advice import Evidence, Layout
from ....program import OUR_FOLDER, Program, stack
from ....remarks import Topic
from ....rules import Check, Requirement
from ....rules.calls import call_of
from ....rules.fault import finding_in_values
from ....rules.sites import TORCH_FOLDER, site_of
from ...job import SCAN, TRACE
from ..cuda import marks
from ..cuda.marks import is_real
from ..current import PASS
from ..following import sizes
from ..loaders import RECENT
from ..operators import Operator
from ..surveying import SURVEY, TAPE, Breach, Checked
from . import reporting, training
from .origins import ORIGINS
from .placeholders import ASSUMED_FINITE
from .reporting import Fault
from .window import WINDOW

_INDEX_ARGUMENTS = ("index", "indices", "target")
_calls: collections.Counter[Any] = collections.Counter()
_ranges: dict[Any, Requirement | None] = {}
_raised: collections.deque[tuple[BaseException, Raised]] = collections.deque(maxlen=4)


class PassedOver(NamedTuple):
    """A fault past which the code goes on."""

    args: tuple[Any, ...] | None
    """The op's arguments with legal values. None if they cannot be made, so that the op must not run."""


def check(info: Operator, args: Any, kwargs: Any, is_fatal: bool) -> Fault | PassedOver | None:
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
    checked, failed = False, []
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
        if torch._C._current_autograd_node() is None:
            line = site.line if TAPE.is_on else None
            SURVEY.note_check(Checked(tensor, requirement, route, line, bool(own.tickets), TAPE.position), own.tickets)
        if requirement.holds(tensor):
            if RECENT:
                RECENT[-1].epoch.passed[info.rule, requirement] += 1
            continue
        if own.drawn_by == ASSUMED_FINITE:
            PASS.stop(Topic.VALUES_NEEDED(names=[]))
        values, has_fixed_range = tensor.detach(), _ranges[route, number] is not None
        breach = Breach(route, values, requirement, reporting.view_of(tensor), own.tickets, has_fixed_range)
        failed.append((tensor, requirement))
        if SURVEY.is_past_a_fault:
            if not (is_fatal or PASS.job.knows_a_fault or not info.rule.asserts):
                return None
            if torch._C._current_autograd_node() is None:
                SURVEY.note_fault(breach)
            continue
        finding = finding_in_values(
            call_of(info.op, info.rule, args, tensor, requirement, frame), requirement, site, values
        )
        finding.call = None if SURVEY.has_skipped_batches else _calls[route]
        finding.forward_line = training.forward_line()
        is_traced = PASS.method == TRACE and finding.kind == "nonfinite"
        finding.origin = ORIGINS.origin_of(tensor) if is_traced else None
        evidence = Evidence(
            finding, site, list(stack(frame)), requirement, Layout.of(tensor), values, is_replay=True, readable=is_real
        )
        evidence.replayed = PASS.job.cells
        if finding.kind == "index" and not evidence.is_about_lengths:
            evidence.size_origin = sizes.limit_origin(info, args, tensor, evidence.size)
        arrival = ORIGINS.arrival_of(tensor) if is_traced else None
        fault = Fault(evidence, breach, own.drawn_by, (info.rule, requirement), arrival)
        if not (is_fatal or not info.rule.asserts or requirement.ascending):
            return fault
        reporting.report(fault, can_go_on=True)
    PASS.checked[info.rule.name] += 1 if checked and not failed else 0
    return PassedOver(_made_legal(args, failed)) if failed else None


def _made_legal(args: Any, failed: list[Check]) -> tuple[Any, ...] | None:
    """The arguments with the lowest legal value in the place of each bad one."""
    given = set(map(id, marks.tensors_in(args)))
    if any(id(tensor) not in given or wanted.ascending or wanted.positive for tensor, wanted in failed):
        return None
    legal = {id(tensor): tensor.masked_fill(wanted.violations(tensor), max(wanted.low, 0)) for tensor, wanted in failed}
    for tensor, _ in failed:
        marks.put(legal[id(tensor)], marks.of(tensor))
    return tree_map_only(Tensor, lambda tensor: legal.get(id(tensor), tensor), tuple(args))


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
