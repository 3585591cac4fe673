"""Explains PyTorch's "CUDA error: device-side assert triggered". Start with `%load_ext cudadoctor`."""

# The imports inside functions keep `import cudadoctor` free of torch and IPython.

from contextlib import AbstractContextManager
from typing import Any

from .report import Finding, Report, last_report
from .torch_version import check_torch

__all__ = ["Finding", "Report", "guard", "last_report", "load_ipython_extension", "unload_ipython_extension"]


def guard() -> AbstractContextManager[None]:
    """Within this block, raise at a bad index before the GPU sees it, so that the context survives.

    The exception is an `IndexError`, or a `ValueError` for a value out of range, and has a `report`.
    """
    check_torch()
    from .device.guard import guarding

    return guarding()


def load_ipython_extension(shell: Any) -> None:
    from .notebook import load

    load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from .notebook import unload

    unload()
