"""CUDA's streams and events, for a process in which everything runs in order."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch


def giving(value: Any) -> Callable[..., Any]:
    """A function that takes anything, and gives this value."""
    return lambda *_, **__: value


class NullContext(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """A context that takes anything, and does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


class Event:
    """A CUDA event that reads the CPU's clock."""

    device = torch.device("cuda", 0)
    cuda_event = event_id = 0
    query = giving(True)
    wait = synchronize = giving(None)

    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = 0.0

    def record(self, *_: Any, **__: Any) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        return (end_event._time - self._time) * 1000


class Stream(NullContext):
    """A CUDA stream. There is never anything to wait for."""

    device = torch.device("cuda", 0)
    device_type = 1  # torch's number for CUDA
    device_index = cuda_stream = native_handle = stream_id = priority = 0
    query = giving(True)
    is_capturing = giving(False)
    priority_range = staticmethod(giving((0, -3)))
    synchronize = wait_stream = wait_event = giving(None)

    def __enter__(self) -> Any:
        return self

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event
