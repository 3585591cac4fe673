"""The raw facts that the recorder keeps of an op, and the finding that is built from them after a failure."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..advice import Evidence, Layout, explain
from ..batches import Lead
from ..report import Finding
from ..rules import Check, Requirement, Rule
from ..rules.calls import Call, plain_call
from ..rules.fault import finding_in_summary, finding_in_values
from ..rules.sites import Site
from ..rules.summary import count_illegal, read_summary
from .ranks import own_rank


class Launch(NamedTuple):
    """One call of one op."""

    op: Any
    rule: Rule
    site: Site
    module: weakref.ref[Any] | None
    number: int | None
    """Which of its line's calls it was."""
    device: int
    moment: int
    """How many batches had been noted."""


class Copy(NamedTuple):
    """What a slot's bytes mean."""

    requirement: Requirement | None
    """None for an op's whole input, to which its rule has yet to be applied."""
    call: Call | None
    """Only where the caller's frames were needed to tell it."""
    layout: tuple[Any, ...]
    dtype: torch.dtype
    compact_shape: Sequence[int]
    is_summary: bool


class Culprit(NamedTuple):
    """A bad value that went into a kernel."""

    finding: Finding
    lead: Lead


def is_suspect(launch: Launch, copy: Copy, recorded: Tensor) -> bool:
    return count_illegal(recorded) > 0 if copy.is_summary else _violated(launch, copy, recorded) is not None


def _violated(launch: Launch, copy: Copy, recorded: Tensor) -> Check | None:
    values = recorded.expand(Layout(*copy.layout).shape)
    checks = [(values, copy.requirement)] if copy.requirement else launch.rule.checks((values,), {})
    return next(((tensor, requirement) for tensor, requirement in checks if not requirement.holds(tensor)), None)


def culprit_in(launch: Launch, copy: Copy, recorded: Tensor, running: Sequence[FrameType]) -> Culprit:
    """For a copy that is suspect. `running` are the frames that have not ended since."""
    site, layout = launch.site._replace(module=launch.module or launch.site.module), Layout(*copy.layout)
    values = tally = None
    if copy.is_summary:
        requirement = copy.requirement
        assert requirement
        summary = read_summary(recorded, copy.dtype, requirement, copy.compact_shape, layout.shape)
        call = copy.call or plain_call(launch.op, launch.rule, layout.shape)
        finding, tally = finding_in_summary(call, requirement, site, summary), summary.tally
    else:
        check = _violated(launch, copy, recorded)
        assert check
        values, requirement = check
        layout = layout if values.shape == layout.shape else Layout.of(values)
        call = copy.call or plain_call(launch.op, launch.rule, values.shape)
        finding = finding_in_values(call, requirement, site, values)
    finding.call, finding.rank, finding.device = launch.number, own_rank(), f"cuda:{launch.device}"
    frames = [frame for frame in running if any(frame.f_code is line.code for line in site.lines)]
    explain(Evidence(finding, site, frames, requirement, layout, values, tally, readable=lambda one: one.is_cpu))
    return Culprit(finding, Lead(requirement, values, launch.moment, site.program))
