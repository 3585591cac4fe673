"""`torch.cuda` and `torch.accelerator`, for a process that has no GPU."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ..patching import NOT_FOUND
from . import autocast, marks, randomness

_ANY_CARD = {"name": "CPU replay", "major": 8, "minor": 0, "total_memory": 16 << 30, "multi_processor_count": 1}
_cards = [SimpleNamespace(**_ANY_CARD)]


def pretend_to_have(gpus: list[dict[str, Any]]) -> None:
    _cards[:] = [SimpleNamespace(**_ANY_CARD | gpu) for gpu in gpus or [{}]]


def _giving(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


class _Scope(contextlib.nullcontext[None]):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


class Event:
    """A CUDA event that reads the CPU's clock."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = 0.0

    def record(self, *_: Any, **__: Any) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return (end._time - self._time) * 1000

    query = _giving(True)
    wait = synchronize = _giving(None)


class Stream(_Scope):
    """A CUDA stream. Everything runs in order here, so there is never anything to wait for."""

    device, cuda_stream = torch.device("cuda", 0), 0
    query, is_capturing = _giving(True), _giving(False)
    synchronize = wait_stream = wait_event = _giving(None)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


def _card(device: Any = None) -> SimpleNamespace:
    gpu = marks.gpu_named(device or 0)
    return _cards[min(gpu.index if gpu else 0, len(_cards) - 1)]


_NOTHING = "init _lazy_init synchronize empty_cache ipc_collect set_device set_device_index set_stream seed seed_all \
reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats \
set_per_process_memory_fraction"
_ZERO = "current_device current_device_index current_device_idx memory_allocated memory_reserved memory_cached \
max_memory_allocated max_memory_reserved max_memory_cached utilization initial_seed"

_FUNCTIONS: dict[str, Any] = {
    **dict.fromkeys(_NOTHING.split(), _giving(None)),
    **dict.fromkeys(_ZERO.split(), _giving(0)),
    **dict.fromkeys(("is_available", "is_bf16_supported"), _giving(True)),
    **dict.fromkeys(("device", "device_of", "device_index", "stream"), _Scope),
    **dict.fromkeys(("current_stream", "default_stream"), _giving(Stream())),
    **dict.fromkeys(("mem_get_info", "get_memory_info"), lambda device=None: (_card(device).total_memory,) * 2),
    **dict.fromkeys(("manual_seed", "manual_seed_all"), randomness.seed),
    "Stream": Stream,
    "Event": Event,
    "is_current_stream_capturing": _giving(False),
    "current_accelerator": _giving(torch.device("cuda")),
    "device_count": lambda: len(_cards),
    "get_device_properties": _card,
    "get_device_name": lambda device=None: _card(device).name,
    "get_device_capability": lambda device=None: (_card(device).major, _card(device).minor),
    "memory_stats": lambda device=None: collections.defaultdict(int),
    "memory_summary": _giving("(a replay has no GPU memory)"),
    "get_rng_state": randomness.get_state,
    "set_rng_state": randomness.set_state,
    "get_rng_state_all": lambda: [randomness.get_state()],
    "set_rng_state_all": lambda states: randomness.set_state(next(iter(states))),
}


class _LegacyType(type):
    """`torch.cuda.LongTensor` and its kin."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.Tensor:
        return getattr(torch, cls.__name__)(*(a.cpu() if isinstance(a, torch.Tensor) else a for a in args)).cuda()

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype


def install() -> None:
    modules = torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator
    NOT_FOUND.extend(f"torch.cuda.{name}" for name in _FUNCTIONS if not any(name in vars(one) for one in modules))
    for module in modules:
        vars(module).update({name: value for name, value in _FUNCTIONS.items() if name in vars(module)})
    for kind in ("Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double", "Bool"):
        name = kind + "Tensor"
        attributes = {"__module__": "torch.cuda", "dtype": getattr(torch, name).dtype, "is_cuda": True}
        setattr(torch.cuda, name, _LegacyType(name, (), attributes))
    torch.cuda._initialized = True  # activation checkpointing keeps the GPU's random state only if so
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.cuda.nvtx.mark = _giving(0)
    torch.backends.cudnn.is_acceptable = _giving(False)
    torch.Generator = randomness.Generator  # type: ignore[misc]
    torch.serialization.register_package(0, _saved_location, _load_to_gpu)
    autocast.install()


def _saved_location(storage: Any) -> str | None:
    gpu = marks.on(storage).gpu
    return str(gpu) if gpu else None


def _load_to_gpu(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    marks.set_on(getattr(storage, "_untyped_storage", storage), marks.Marks(marks.gpu_named(location)))
    return storage
