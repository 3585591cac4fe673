"""Checks each op before its launch and raises, so that the context survives."""

from __future__ import annotations

import contextlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from ..advice import Evidence, Layout, explain
from ..program import Program, stack
from ..report import Finding, Report, publish
from ..rules import Check, Rule
from ..rules.calls import call_of
from ..rules.fault import finding_in_values
from ..rules.pieces import compact, to_host
from . import hooks
from .probe import sticky_in
from .recorder import running_site

_EAGER_NOTICE = "Code under `torch.compile` runs uncompiled while the guard is on, so that it can be checked."
_LARGEST_COPY = 256 << 10
_log = logging.getLogger("cudadoctor")


class Guard:
    """On for the whole process, autograd's threads included, while anyone holds it."""

    def __init__(self) -> None:
        self.program = Program.main()
        self.annotate: Callable[[Report], None] = lambda report: None
        self.notify: Callable[[str], object] = warnings.warn
        self._faulty_rules: set[Rule] = set()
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

    def _watch(
        self, op: Any, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None
    ) -> None:
        __tracebackhide__ = True
        with hooks.unobserved():
            check = self._first_violated(rule, args, kwargs)
            if check is None:
                _mention_compiled_code(caller)
                return
            finding = _describe(op, rule, args, check, caller, self.program)
        report = Report("healthy", "guard", "found", findings=[finding])
        report.notes.append("The guard stopped this before the GPU ran it. Your variables are intact.")
        with contextlib.suppress(Exception):
            self.annotate(report)
        publish(report)
        error: Any = (IndexError if finding.kind == "index" else ValueError)(str(finding))
        error.report = report
        raise error

    def _first_violated(self, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Check | None:
        """An error of our own lets the op through. The guard stays on, since the other rules still protect."""
        try:
            if not hooks.must_stand_aside():
                return next((check for check in rule.checks(args, kwargs) if not _holds(check)), None)
        except Exception as error:
            # On a dead context the user's own op is about to say so.
            if not sticky_in(error) and rule not in self._faulty_rules:
                self._faulty_rules.add(rule)
                self.notify(f"The guard could not check `{rule.name}`, because of an error of its own: {error}")
        return None


def _holds(check: Check) -> bool:
    tensor, requirement = check
    values = compact(tensor.detach())
    # One copy costs less than the several launches of checking on the device.
    return requirement.holds(values.cpu() if values.nbytes <= _LARGEST_COPY else values)


def _describe(
    op: Any, rule: Rule, args: tuple[Any, ...], check: Check, caller: FrameType | None, program: Program
) -> Finding:
    tensor, requirement = check
    try:
        site, values = running_site(caller, program), to_host(tensor)
        finding = finding_in_values(call_of(op, rule, args, check, caller), requirement, site, values)
        explain(Evidence(finding, site, list(stack(caller)), requirement, Layout.of(tensor), values))
    except Exception:
        # The value is bad all the same, and must not reach the GPU.
        _log.debug("could not finding_in_values a bad value", exc_info=True)
        message = f"The `{requirement.argument}` given to `{rule.name}` holds a value that it cannot use"
        kind = "range" if tensor.is_floating_point() else "index"
        return Finding(kind, rule.name, argument=requirement.argument, message=message)
    return finding


def _mention_compiled_code(innermost: FrameType | None) -> None:
    global _mentioned
    if not _mentioned and any(frame.f_code.co_name == "compile_wrapper" for frame in stack(innermost)):
        _mentioned = True
        warnings.warn(f"cudadoctor: {_EAGER_NOTICE}", stacklevel=1)


_mentioned = False
GUARD = Guard()


@contextlib.contextmanager
def guarding() -> Iterator[None]:
    GUARD.hold()
    try:
        yield
    finally:
        GUARD.release()
