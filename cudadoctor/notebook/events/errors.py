"""Adds the diagnosis to the error that the front end receives. nbconvert and assistants read nothing else."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class _Error(NamedTuple):
    """The arguments of IPython's `_showtraceback`."""

    kind: type[BaseException]
    value: BaseException
    traceback: Any


class HeldErrors:
    """The errors of the running cell that wait for a diagnosis. IPython would send them before there is one."""

    def __init__(self, shell: Any, must_wait: Callable[[BaseException], bool]) -> None:
        self._shell = shell
        self._must_wait = must_wait
        self._send: Callable[..., None] | None = None
        self._held: list[_Error] = []

    def start(self) -> None:
        """Wraps the shell's method once and for good, since a library may wrap it again."""
        if not self._send:
            self._send = self._shell._showtraceback
            self._shell._showtraceback = self._hold_or_send

    def send(self, diagnosis: str | None = None, result: Any = None) -> None:
        """`result` is the cell's. The exception in it is what the kernel's reply is made from."""
        held = self._held
        self._held = []
        for kind, value, traceback in held:
            assert self._send
            if not diagnosis:
                self._send(kind, value, traceback)
                continue
            # A stand-in of the same name, so that the user's exception stays as it is.
            extended = type(kind.__name__, (RuntimeError,), {})(f"{str(value).rstrip()}\n\n{diagnosis}")
            extended.__traceback__ = value.__traceback__
            self._send(kind, extended, [*traceback, diagnosis] if isinstance(traceback, list) else traceback)
            if result and result.error_in_exec is value:
                result.error_in_exec = extended

    def _hold_or_send(self, kind: type[BaseException], value: BaseException, traceback: Any) -> None:
        assert self._send
        # With `%pdb`, the debugger opens next.
        if not self._shell.call_pdb and isinstance(value, Exception) and self._must_wait(value):
            self._held.append(_Error(kind, value, traceback))
        else:
            self._send(kind, value, traceback)
