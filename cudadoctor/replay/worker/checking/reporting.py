"""From a fault to its finding: the trails, the samples behind it, and then the census."""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....advice import Evidence, HeldSize, MadeSize, Passed, explain
from ....advice.names import instances
from ....own_errors import harmless
from ....rules import Requirement
from ....trails import first_outside_torch
from ..census import Counter, Suspects, Trace, value_trail
from ..census.sources import ALL
from ..current import PASS
from ..following import View, is_followable
from ..loaders import RECENT, Batch, Path, epochs
from ..loaders.fields import field_text
from ..pristine import is_true_name
from ..surveying import SURVEY, Breach
from .window import WINDOW

_LARGEST = 1 << 26
_FINITE = Requirement("input", -sys.float_info.max, math.inf, finite=True)

Arrival = tuple[Batch, Path]
"""The field of a batch in which a NaN came."""


class Fault(NamedTuple):
    """A bad value that an op was given."""

    evidence: Evidence
    breach: Breach
    drawn_by: str | None = None
    check: Any = None
    """The rule and the range, which the batches of other datasets may have passed."""
    arrival: Arrival | None = None


def view_of(tensor: Tensor) -> View | None:
    return View.of(tensor) if is_followable(tensor) and tensor.numel() <= _LARGEST else None


def report(fault: Fault, can_go_on: bool) -> None:
    """Tells the caller, and takes the census. It returns only if that needs the code to go on."""
    evidence, view = fault.evidence, fault.breach.view
    assert evidence.values is not None and evidence.requirement
    finding = evidence.finding
    record_from = WINDOW.start_for_another_pass() if finding.has_table and finding.kind != "nonfinite" else None
    suspects = None
    if fault.arrival:
        suspects = follow_nan(evidence, fault.arrival)
    elif view and finding.has_table and record_from is None:
        with harmless():
            suspects = _follow(evidence, Trace(view, evidence.values, evidence.requirement, list(RECENT)))
            suspects.name_elements(finding.elements)
    if suspects and suspects.batch:
        evidence.passed = [
            Passed(one.dataset, one.length or len(one.indices))
            for one in epochs.that_passed(fault.check, suspects.batch.epoch)
        ]
    if isinstance(evidence.size_origin, HeldSize):
        evidence.size_origin = _as_a_fields(evidence.size_origin, evidence.size)
    explain(evidence)
    if suspects and (place := SURVEY.aftermath.place_of_first(suspects)):
        finding.dataset, finding.index = place.dataset, place.index
    PASS.found(finding, fault.drawn_by, record_from)
    shown = {bad.index for bad in suspects.owners.values()} if suspects and not fault.arrival else set()
    if (counter := SURVEY.aftermath.take_census(fault.breach, suspects, shown)) and suspects:
        with harmless():
            whole = dataclasses.replace(evidence, population=counter.tally(evidence.requirement) if shown else None)
            _explain_again(_with_column(whole, suspects) if suspects.columns is ALL else whole, counter)
    SURVEY.go_on(can_go_on and not fault.arrival)


def follow_nan(evidence: Evidence, arrival: Arrival) -> Suspects | None:
    """Names the sample in which a NaN came, which may be many ops before the fault."""
    batch, path = arrival
    with harmless():
        if (view := batch.views.get(path)) and (values := view.whole()) is not None:
            return _follow(evidence, Trace(view, values, _FINITE, [batch]))
    return None


def _follow(evidence: Evidence, trace: Trace) -> Suspects:
    finding = evidence.finding
    suspects = Suspects(evidence, trace, is_true_name)
    evidence.value_links, evidence.facts, evidence.made_in = value_trail(suspects)
    is_a_stream = suspects.batch is not None and not suspects.batch.indices
    evidence.has_census = bool(suspects.found) and not is_a_stream
    if batch := suspects.batch:
        finding.batch, finding.epoch = (batch.number, batch.epoch.number) if batch.number else (None, None)
    if first := suspects.owners.get(0):
        finding.sample = suspects.name_of(first.index)
    return suspects


def _as_a_fields(origin: HeldSize, size: int) -> MadeSize | HeldSize:
    """The origin of a size, told as the batch's if it is a field's."""
    for batch in RECENT:
        for path, view in batch.views.items():
            axes = list(zip(view.region.shape, view.region.strides))
            if view.storage is origin.storage() and (size, origin.stride) in axes:
                users = tuple(spot for spot in batch.stack if spot.is_users)
                return MadeSize(users, axes.index((size, origin.stride)), len(axes), field_text(path))
    return origin


def _with_column(evidence: Evidence, suspects: Suspects) -> Evidence:
    """Adds the variable that is this field of all the data, and the instruction that made it."""
    if (column := suspects.column) is None:
        return evidence
    variables = instances(evidence.namespace, object, depth=0)
    evidence.column = next((name for name, one in variables if one is column), None)
    if isinstance(column, Tensor) and (view := view_of(column)) and view.past.writes:
        evidence.column_made_at = first_outside_torch(view.past.writes[-1].stack)
    return evidence


def _explain_again(evidence: Evidence, counter: Counter) -> None:
    """Gives the caller the comparisons and the cause that follow from all the data."""
    if evidence.population:
        census = dataclasses.replace(counter.census, rows=counter.first_rows)
        evidence.finding = dataclasses.replace(evidence.finding, census=census)
        with torch._C.DisableTorchFunction():
            explain(evidence)
        PASS.send("advice", finding=dataclasses.asdict(evidence.finding))
