"""Tells one listener of each step of every torch optimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..compiling import never_compiled

_listener: Callable[[Any], None] | None = None
_is_stepping = False


def listen(listener: Callable[[Any], None] | None) -> None:
    """Has the listener called with the optimizer after each step, unless `torch.compile` has compiled that step."""
    global _listener
    _listener = listener
    _register()


@functools.cache
def _register() -> None:
    """Adds our hooks once and for good, since compiled code is compiled again when they change."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@never_compiled
def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    global _is_stepping
    if not is_dynamo_compiling():
        _is_stepping = True


@never_compiled
def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    """Tells the listener. An optimizer that wraps another gets here twice for one step."""
    global _is_stepping
    if not is_dynamo_compiling() and _is_stepping:
        _is_stepping = False
        if _listener:
            _listener(optimizer)
