"""How long the arithmetic that a scan has skipped would take."""

from __future__ import annotations

import collections
import contextlib
import timeit
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from ..cuda import marks
from ..operators import Operator

_SECONDS_AN_ELEMENT, _SECONDS_A_WEIGHT = 1e-9, 1e-8
_TRIAL = 256


class Cost(NamedTuple):
    """The work of one op."""

    flops: int
    dtype: torch.dtype
    elements: int


def cost_of(info: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> Cost:
    results, flops = marks.tensors_in([result]), 0
    if "scaled_dot_product" in info.name:  # the CPU's kernel has no formula
        flops = 4 * args[0].numel() * args[1].shape[-2]
    elif "rnn" in info.name:
        flops = 2 * args[0].shape[:-1].numel() * (args[1].numel() + args[2].numel())
    elif formula := flop_registry.get(info.op.overloadpacket):
        with contextlib.suppress(Exception):
            flops = formula(*args, **kwargs, out_val=result)
    return Cost(flops, results[0].dtype if results else torch.float32, sum(one.numel() for one in results))


Work = dict[torch.dtype | None, int]
"""The floating-point operations for each type, and under None the elements that were made."""


class Costs:
    """Adds up the work that a scan has skipped."""

    def __init__(self) -> None:
        self._work: Work = collections.defaultdict(int)
        self._weights_stepped = 0

    def add(self, cost: Cost) -> None:
        self._work[cost.dtype] += cost.flops
        self._work[None] += cost.elements

    def add_work(self, work: Work) -> None:
        for kind, amount in work.items():
            self._work[kind] += amount

    def so_far(self) -> Work:
        return dict(self._work)

    def since(self, earlier: Work) -> Work:
        return {kind: amount - earlier.get(kind, 0) for kind, amount in self._work.items()}

    def add_step(self, weights: int) -> None:
        self._weights_stepped += weights

    def full_seconds(self, scan_seconds: float, has_backward: bool) -> float:
        """How long a full replay should take. Backward is about twice the work of forward."""
        forward = sum(flops / _flops_a_second(dtype) for dtype, flops in self._work.items() if dtype and flops)
        forward += self._work[None] * _SECONDS_AN_ELEMENT
        if not has_backward:
            return scan_seconds + forward
        return 2 * scan_seconds + 3 * forward + self._weights_stepped * _SECONDS_A_WEIGHT


def _flops_a_second(dtype: torch.dtype) -> float:
    square = torch.ones(
        _TRIAL, _TRIAL, dtype=dtype if dtype.is_floating_point and dtype.itemsize > 1 else None, device="cpu"
    )
    return 2 * _TRIAL**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=3))


COSTS = Costs()
