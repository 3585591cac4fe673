"""Makes code under `torch.compile` run as plain torch, so that the guard sees its ops."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any

from ..imports import when_imported
from .startup import when_cuda_starts

_lock, _stance = threading.RLock(), contextlib.ExitStack()
_holders = 0
_dynamo: Any = None


def hold() -> None:
    global _holders
    _wait_for_the_compiler()
    with _lock:
        _holders += 1
        if _holders == 1:
            _force_eager()


def release() -> None:
    global _holders
    with _lock:
        _holders -= 1
        if not _holders:
            _stance.close()


@functools.cache
def _wait_for_the_compiler() -> None:
    """Has `_meet` called once CUDA and the compiler are both in use.

    Importing it takes seconds, and a process that never uses CUDA should stay compiled.
    """
    when_cuda_starts(lambda: when_imported("torch._dynamo", _meet))


def _meet(dynamo: Any) -> None:
    global _dynamo
    with _lock:
        _dynamo = dynamo
        _force_eager()


def _force_eager() -> None:
    if _holders and _dynamo:
        _stance.enter_context(_dynamo.set_stance("force_eager"))
