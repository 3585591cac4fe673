"""Putting work off until the process first uses CUDA, so that one which never does pays nothing."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def when_cuda_starts(task: Callable[[], object]) -> None:
    """Runs the task at once if CUDA has started already. It never starts CUDA."""

    @never_compiled
    def run() -> None:
        try:
            task()
        except Exception as error:  # which would otherwise fail the user's first `.cuda()`
            warnings.warn(f"cudadoctor could not start watching the GPU: {error!r}", stacklevel=1)

    torch.cuda._lazy_call(run)


def never_compiled(function: _Function) -> _Function:
    """Keeps `torch.compile` out of a function that torch calls, and out of whatever that calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
