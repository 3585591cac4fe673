"""Wraps the CUDA kernel of each checked op. Other ops, and CPU tensors, never come here."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..rules import RULES, Rule


class Watcher(Protocol):
    def __call__(self, op: Any, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Undo | None:
        """Runs ahead of the launch."""


Undo = Callable[[Exception], None]
"""Called if the op raises."""

guard: Watcher | None = None
recorder: Watcher | None = None

# Registered once and kept: removing a kernel while another thread runs it crashes the process.
_libraries: dict[Any, torch.library.Library] = {}


class _Thread(threading.local):
    inside = False  # `embedding` calls `index_select`, and only the outer call is the user's


_thread = _Thread()


def install() -> None:
    """Does not initialize CUDA."""
    if torch.backends.cuda.is_built():
        for op, rule in RULES.items():
            if op not in _libraries:
                _wrap(op, rule)


def _wrap(op: Any, rule: Rule) -> Callable[..., Any]:
    below = torch.library.get_kernel(op, "CUDA").call_boxed

    def launch(keys: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        watcher, outer, undo = guard or recorder, _thread.inside, None
        _thread.inside = True
        try:
            if watcher and not outer:
                undo = watcher(op, rule, args, kwargs)
            return below(keys, *args, **kwargs)
        except Exception as error:
            if undo:
                undo(error)
            if "SafeKernelFunction has been invalidated" not in str(error):
                # Our frames are dropped, so that `%debug` opens where it would for torch's own error.
                assert error.__traceback__
                error.__traceback__ = None if hasattr(error, "report") else error.__traceback__.tb_next
                raise
        finally:
            _thread.inside = outer
        # Another library has removed the kernel that this one wrapped. Wrap what was beneath that.
        _libraries.pop(op)._destroy()
        return _wrap(op, rule)(keys, *args, **kwargs)

    frames = torch._C._dynamo.eval_frame  # after a graph break, torch.compile would trace this function
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(launch.__code__, frames._FrameExecStrategy(skip, skip))

    _libraries[op] = library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl(op, launch, "CUDA", with_keyset=True, allow_override=True)
    return launch


def must_stand_aside() -> bool:
    """A graph capture would replay our copies and cannot wait; a trace would keep our ops."""
    return torch.cuda.is_current_stream_capturing() or torch._C._get_tracing_state() is not None


def unobserved() -> Any:
    """A context in which the user's modes, a FLOP counter say, do not see our own ops."""
    return torch._C.DisableTorchFunction()
