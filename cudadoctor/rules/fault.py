"""From a violated requirement to the facts of a Finding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..report import MAX_ELEMENTS, Finding, number_text, plain_number
from .calls import Call
from .requirement import Requirement
from .sites import Site

_BARS = 20


def unravel(flat: int, shape: Sequence[int]) -> list[int]:
    position = []
    for size in reversed(shape):
        flat, at = divmod(flat, size)
        position.append(at)
    return position[::-1]


def finding_at(site: Site, kind: str, **facts: Any) -> Finding:
    finding = Finding(kind, line=site.line, **facts)
    if site.lines:
        finding.file, finding.lineno = site.lines[0].code.co_filename, site.lines[0].number
    return finding


def describe(call: Call, requirement: Requirement, site: Site, values: Tensor) -> Finding:
    """`values` is on the host, and at least one of them is illegal."""
    values = values.reshape(-1)
    bad = requirement.violations(values)
    places = bad.nonzero()[:, 0]
    shown = places[:MAX_ELEMENTS]
    if requirement.ascending and places[0] > 0:
        requirement = requirement._replace(low=int(values[places[0] - 1]))
    finding = describe_some(call, requirement, site, shown.tolist(), values[shown].tolist(), len(places))
    finding.histogram = _histogram(values, bad, requirement)
    return finding


def describe_some(
    call: Call, requirement: Requirement, site: Site, places: list[int], values: list[float], count: int
) -> Finding:
    """For `count` illegal values, of which the first few are known, with their row-major places."""
    first = values[0]
    is_index = isinstance(first, int) and not requirement.message
    finding = finding_at(
        site,
        "index" if is_index else "range" if math.isfinite(first) else "nonfinite",
        op=call.op,
        function=call.function,
        argument=requirement.argument,
        value=plain_number(first),
        position=unravel(places[0], call.shape),
        shape=list(call.shape),
        valid=[plain_number(requirement.low), plain_number(requirement.high)],
        count=count,
        elements=[
            {"position": unravel(place, call.shape), "value": plain_number(value)}
            for place, value in zip(places, values)
        ],
    )
    if requirement.message:
        finding.message = requirement.message.format(value=first, position=finding.position or [0])
    return finding


def _histogram(values: Tensor, bad: Tensor, requirement: Requirement) -> list[dict[str, Any]]:
    """Bars below, within and above the valid range. No bar mixes legal and illegal values."""
    if requirement.message:
        return []
    finite = values.isfinite()
    below, above = values.double() < requirement.low, values.double() > requirement.high
    bars = [
        *_bars(values[~bad & below], 1, True),
        *_bars(values[bad & finite & ~above], 3, False),
        *_bars(values[~bad & finite & ~below & ~above], _BARS, True, requirement),
        *_bars(values[bad & finite & above], 3, False),
        *_bars(values[~bad & finite & above], 1, True),
    ]
    if count := int((bad & ~finite).sum()):
        bars.append({"label": "NaN or inf", "count": count, "valid": False})
    return bars


def _bars(values: Tensor, most: int, valid: bool, span: Requirement | None = None) -> list[dict[str, Any]]:
    if span is not None and math.isfinite(span.high):
        low, high = span.low, span.high
    elif values.numel():
        low, high = values.min().item(), values.max().item()
    else:
        return []
    if values.is_floating_point():
        edges = [low + (high - low) * bar / most for bar in range(most + 1)] if high > low else [low, high]
        ranges = list(itertools.pairwise(edges))
    else:
        width = -((int(low) - int(high) - 1) // most)
        ranges = [(start, min(start + width - 1, high)) for start in range(int(low), int(high) + 1, width)]
    starts = torch.tensor([start for start, _ in ranges[1:]], dtype=torch.float64, device="cpu")
    counts = torch.bucketize(values.double(), starts, right=True).bincount(minlength=len(ranges))
    return [
        {"label": " to ".join(dict.fromkeys(map(number_text, ends))), "count": count, "valid": valid}
        for ends, count in zip(ranges, counts.tolist())
    ]
