"""Where the elements of a tensor or an array lie. A place counts them in row-major order, an address in memory."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor


class Region(NamedTuple):
    """A start, and a length and a stride for each axis."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Region:
        """A tensor's region in its storage, in elements."""
        return cls(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    @classmethod
    def in_memory(cls, holder: Tensor | np.ndarray) -> Region:
        """A region in the process's memory, in bytes. That also finds what a tensor shares with an array."""
        if isinstance(holder, np.ndarray):
            return cls(holder.ctypes.data, holder.shape, holder.strides)
        return cls(holder.data_ptr(), tuple(holder.shape), tuple(step * holder.itemsize for step in holder.stride()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct(self) -> int:
        """The number of elements, less the repeats of `expand`."""
        return math.prod(length for length, stride in zip(self.shape, self.strides) if stride)

    def may_hold(self, lowest: int, highest: int) -> bool:
        end = self.offset + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides))
        return self.size > 0 and lowest <= end and highest >= self.offset

    def expanded_to(self, shape: tuple[int, ...]) -> Region:
        own = (stride if length > 1 else 0 for length, stride in zip(self.shape, self.strides))
        return Region(self.offset, shape, (*[0] * (len(shape) - len(self.shape)), *own)[-len(shape) :] if shape else ())

    def addresses(self, places: np.ndarray) -> np.ndarray:
        addresses = np.full(len(places), self.offset, np.int64)
        for length, stride in zip(reversed(self.shape), reversed(self.strides)):
            places, at = np.divmod(places, length)
            addresses += at * stride
        return addresses

    def places(self, addresses: np.ndarray) -> np.ndarray:
        """The place of each address, or -1 for one that is outside."""
        rest = addresses - self.offset
        places = np.zeros_like(rest)
        is_inside = np.full(len(rest), self.size > 0)
        for axis in sorted(range(len(self.shape)), key=self.strides.__getitem__, reverse=True):
            if self.strides[axis] > 0 and self.shape[axis] > 1:
                at, rest = np.divmod(rest, self.strides[axis])
                is_inside &= (at >= 0) & (at < self.shape[axis])
                places += at * math.prod(self.shape[axis + 1 :])
        return np.where(is_inside & (rest == 0), places, -1)
