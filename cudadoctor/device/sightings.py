"""Tells a listener of a CUDA error as it is made, before it unwinds any frame or is caught."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from .probe import library_behind, sticky_in
from .startup import never_compiled

_TOOL = 4  # Python has set aside no use for this number


def listen(on_sight: Callable[[], None]) -> None:
    """Calls `on_sight` at each error that may mean a dead context. Only the probe can tell whether it does."""
    initialize = torch.AcceleratorError.__init__

    @never_compiled
    def on_creation(error: BaseException, *args: Any) -> None:
        initialize(error, *args)  # type: ignore[arg-type]
        if sticky_in(error):
            on_sight()

    @never_compiled
    def on_raise(code: Any, offset: int, error: BaseException) -> None:
        if type(error) is RuntimeError and library_behind(error):
            on_sight()

    torch.AcceleratorError.__init__ = on_creation  # type: ignore[method-assign, assignment]
    # cuBLAS and cuDNN raise a plain RuntimeError, which only Python 3.12 and later can show us in time.
    if monitoring := getattr(sys, "monitoring", None):
        with contextlib.suppress(ValueError):  # another tool has the number
            monitoring.use_tool_id(_TOOL, "cudadoctor")
            monitoring.register_callback(_TOOL, monitoring.events.RAISE, on_raise)
            monitoring.set_events(_TOOL, monitoring.events.RAISE)
