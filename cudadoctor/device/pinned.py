"""Pinned host memory: our own, which outlives the context, and torch's, which is dangerous to free after a fault."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_PORTABLE = 1
_SAFE_FREE = "pinned_free_catch_all"


class PinnedMemory:
    """Memory that copies from the device can land in without a wait. It is never freed."""

    def __init__(self, size: int) -> None:
        # A shared mapping, since private pages can part from the GPU's view of them after a fork.
        self.bytes = mmap.mmap(-1, size)
        whole = torch.frombuffer(self.bytes, dtype=torch.uint8)
        if error := int(torch.cuda.cudart().cudaHostRegister(whole.data_ptr(), size, _PORTABLE)):
            # The failure leaves its error for the next launch, which must not be the user's.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device="cuda").add_(1)
            raise RuntimeError(f"host memory could not be pinned (CUDA error {error})")
        self._storage = whole.untyped_storage()
        self._forms: dict[tuple[torch.dtype, Sequence[int]], tuple[Tensor, Sequence[int], int]] = {}

    def view(self, start: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """A contiguous tensor that begins at this byte."""
        typed, strides, item_size = self._forms.get((dtype, shape)) or self._new_form(dtype, shape)
        return typed.as_strided(shape, strides, start // item_size)

    def _new_form(self, dtype: torch.dtype, shape: Sequence[int]) -> tuple[Tensor, Sequence[int], int]:
        if len(self._forms) > 1024:  # shapes that never repeat
            self._forms.clear()
        with torch.inference_mode(False):
            typed = torch.empty(0, dtype=dtype, device="cpu").set_(self._storage)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        form = self._forms[dtype, shape] = typed, strides, dtype.itemsize
        return form


def make_freeing_safe() -> bool:
    """Have torch warn, instead of aborting the process, when a pinned batch is freed on a dead context.

    Call it once CUDA is in use, when the user's own allocator settings are in. False if this torch cannot do so.
    """
    if not hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return False
    theirs = torch._C._accelerator_getAllocatorSettings()
    if _SAFE_FREE in theirs:
        return f"{_SAFE_FREE}:True" in theirs.replace(" ", "")
    try:
        # Each call resets the options that it leaves out.
        torch._C._accelerator_setAllocatorSettings(",".join(filter(None, [theirs.strip(", "), f"{_SAFE_FREE}:True"])))
    except (RuntimeError, ValueError):
        torch._C._accelerator_setAllocatorSettings(theirs)
        return False
    return True
