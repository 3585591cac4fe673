"""What one tensor's values must satisfy."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Requirement(NamedTuple):
    """An inclusive range. It holds no tensor, so the recorder may keep it."""

    argument: str
    low: float
    high: float
    ignore: int | None = None
    """One more legal value."""
    finite: bool = False
    """Infinity is illegal even where `high` is infinite."""
    positive: bool = False
    """`low` itself is illegal."""
    ascending: bool = False
    """No value of this vector is below the one before it."""
    message: str | None = None
    """The headline, with `{value}` and `{position}`, where a range would not explain the fault."""

    def violations(self, values: Tensor) -> Tensor:
        """True where a value is illegal. Never waits for the device."""
        if values.is_floating_point():
            above_low = values > self.low if self.positive else values >= self.low
            below_high = values < math.inf if self.finite else values <= self.high
            return ~(above_low & below_high)  # NaN fails both comparisons
        values = values.long()  # a bound may not fit a narrower type
        high = None if self.high == math.inf else int(self.high)
        bad = values != values.clamp(int(self.low) + self.positive, high)
        if self.ignore is not None:
            bad &= values != self.ignore
        if self.ascending:
            bad[1:] |= values[1:] < values[:-1]
        return bad

    def holds(self, values: Tensor) -> bool:
        """Whether every value is legal. Waits, if they are on a device."""
        if values.is_cpu and values.dtype is torch.int64 and not (self.ascending or self.positive):
            smallest, largest = values.aminmax()  # the usual case, in one pass
            if self.low <= smallest.item() and largest.item() <= self.high:
                return True
        return not self.violations(values).any().item()


Check = tuple[Tensor, Requirement]
