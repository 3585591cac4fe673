"""Which device an op's result would be on, and whether the GPU would accept its arguments."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import marks

checks_devices = True

INHERIT: Any = object()

# CUDA takes host tensors in these, or in what they break down into.
_MIXING_FUNCTIONS = re.compile(r"ctc_loss|.*pack.*_sequence|lstm|gru|rnn_\w+|tensor_split|\w+_as|bernoulli_?")
MIXING_OPS = re.compile(r"copy_|set_|_?index(_put.*)?$|_foreach|_fused|_amp|.*_like$|is_same_size|resize_as_")


class _Call(threading.local):
    """The Python-level call that the present ops belong to."""

    function: Any = None
    args: Sequence[Any] = ()
    target: Any = INHERIT
    """The device that it asked for: a GPU, or None for the host."""


CALL = _Call()


class DeviceMismatch(RuntimeError):
    """The error that CUDA would raise for tensors on different devices."""


def ambient_gpu() -> torch.device | None:
    """The device of the call that is running, for a tensor that torch makes from nothing inside it."""
    return next(filter(None, (marks.of(tensor).gpu for tensor in marks.tensors_in(CALL.args))), None)


def check_mixing(tensors: list[Tensor], gpu: torch.device) -> None:
    name = getattr(CALL.function, "__name__", "")
    if not checks_devices or _MIXING_FUNCTIONS.fullmatch(name) or torch._C._current_autograd_node() is not None:
        return
    # Only what the caller passed counts: on the CPU, torch skips the moves that it would make for itself.
    passed = {id(marks.home(tensor)) for tensor in marks.tensors_in(CALL.args)}
    for tensor in tensors:
        is_host = tensor.is_cpu and marks.of(tensor).gpu is None
        if is_host and tensor.dim() and tensor.numel() and id(marks.home(tensor)) in passed:
            raise DeviceMismatch(
                f"Expected all tensors to be on the same device, but found at least two devices, {gpu} and cpu! "
                f"The one on the CPU has shape {list(tensor.shape)}."
            )


def check_index(source: Tensor, gpu: torch.device) -> None:
    if checks_devices and marks.of(source).gpu is None and torch._C._current_autograd_node() is None:
        raise DeviceMismatch(f"The indices are on {gpu}, but the tensor that they index is on the CPU.")
