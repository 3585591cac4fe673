"""The process-wide state that a cell's results depend on: random generators and torch's defaults."""

from __future__ import annotations

import os
import random
from typing import Any

import numpy as np
import torch
import torch.utils._device


def read(device_alive: bool) -> dict[str, Any]:
    default_device = torch.utils._device.CURRENT_DEVICE  # `get_default_device()` would allocate there
    on_gpu = device_alive and torch.cuda.is_initialized()
    return {
        "python_random": random.getstate(),
        "numpy_random": np.random.get_state(legacy=False),
        "torch_random": torch.get_rng_state().numpy().tobytes(),
        "cuda_random": [state.numpy().tobytes() for state in torch.cuda.get_rng_state_all()] if on_gpu else [],
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "device": default_device and str(default_device),
        "grad_enabled": torch.is_grad_enabled(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "deterministic_warns": torch.is_deterministic_algorithms_warn_only_enabled(),
        "folder": _working_folder(),
    }


def apply(settings: dict[str, Any]) -> None:
    """All but the folder and CUDA's generators, which a replay and a restore treat differently."""
    random.setstate(settings["python_random"])
    np.random.set_state(settings["numpy_random"])
    torch.set_rng_state(state_tensor(settings["torch_random"]))
    torch.set_default_dtype(getattr(torch, settings["dtype"]))
    torch.set_grad_enabled(settings["grad_enabled"])
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True, warn_only=settings["deterministic_warns"])
    if settings["device"]:
        torch.set_default_device(settings["device"])


def state_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None
