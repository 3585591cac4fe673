"""Checks each op before its launch and raises, so that the context survives."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from ..advice import Evidence, Layout, explain
from ..report import Report, publish
from ..rules import Check, Rule
from ..rules.calls import call_of
from ..rules.fault import describe
from ..rules.sites import stack
from . import hooks
from .recorder import running_site

EAGER_NOTICE = "Code under `torch.compile` runs uncompiled while the guard is on, so that it can be checked."
_LARGEST_COPY = 256 << 10


class Guard:
    """On for the whole process, autograd's threads included, while anyone holds it."""

    def __init__(self) -> None:
        self.annotate: Callable[[Report], None] = lambda report: None
        self._holders = 0
        self._lock = threading.Lock()
        self._eager = contextlib.ExitStack()

    def hold(self) -> None:
        with self._lock:
            if not self._holders:
                hooks.install()
                self._eager.enter_context(torch.compiler.set_stance("force_eager"))
                hooks.guard = self._watch
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                hooks.guard = None
                self._eager.close()

    def _watch(self, op: Any, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        __tracebackhide__ = True
        if hooks.must_stand_aside():
            return
        frame = sys._getframe(1).f_back
        with hooks.unobserved():
            check = next((check for check in rule.checks(args, kwargs) if not _holds(check)), None)
            if check is None:
                _mention_compiled_code(frame)
                return
            tensor, requirement = check
            site, values = running_site(frame), tensor.detach().cpu()
            finding = describe(call_of(op, rule, args, check, frame), requirement, site, values)
            explain(Evidence(finding, site, list(stack(frame)), requirement, Layout.of(tensor), values))
        report = Report("healthy", "guard", "found", findings=[finding])
        report.notes.append("The guard stopped this before the GPU ran it. Your variables are intact.")
        self.annotate(report)
        publish(report)
        error: Any = (IndexError if finding.kind == "index" else ValueError)(str(finding))
        error.report = report
        raise error


def _holds(check: Check) -> bool:
    tensor, requirement = check
    # One copy costs less than the several launches of checking on the device.
    return requirement.holds(tensor.detach().cpu() if tensor.nbytes <= _LARGEST_COPY else tensor)


def _mention_compiled_code(innermost: FrameType | None) -> None:
    global _mentioned
    if not _mentioned and any(frame.f_code.co_name == "compile_wrapper" for frame in stack(innermost)):
        _mentioned = True
        warnings.warn(f"cudadoctor: {EAGER_NOTICE}", stacklevel=1)


_mentioned = False
GUARD = Guard()


@contextlib.contextmanager
def guarding() -> Iterator[None]:
    GUARD.hold()
    try:
        yield
    finally:
        GUARD.release()
