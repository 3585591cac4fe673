"""Notices the GPU's error in the output of a `!command`, whose process this kernel cannot watch."""

from __future__ import annotations

import ast
import contextlib
import linecache
import re
import shlex
import shutil
import sys

from ..device import assert_text
from ..program import Program, stack
from ..render import markup
from ..render.markup import Markup
from .tap import Tap

_ERROR = "device-side assert triggered"
_LONGEST_LINE = 2000
_NEEDS_NO_HINT = re.compile(r"\s*(cat|head|tail|grep|less|echo)\b|.*\bcudadoctor (run|check)\b")
_NEEDS_A_SHELL = re.compile(r"&&|\|\||;|^\s*(\w+=|\(|(time|for|source)\b)")


class ShellCommands:
    """Reads the output of a cell's shell commands as it passes."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._tap: Tap | None = None
        self._line = ""
        self._failed: str | None = None

    def before_cell(self, python: str) -> None:
        """Starts reading. IPython copies a command's output, errors included, to `sys.stdout`."""
        self._stop()
        self._line, self._failed = "", None
        if "get_ipython().system(" in python:
            self._tap = Tap(sys.stdout, self._read)

    def after_cell(self) -> Markup | None:
        """The hint, if a command has failed in this way."""
        self._stop()
        command, self._failed = self._failed, None
        if not command or _NEEDS_NO_HINT.match(command):
            return None
        program = "cudadoctor" if shutil.which("cudadoctor") else f"{shlex.quote(sys.executable)} -m cudadoctor"
        watched = f"bash -c {shlex.quote(command)}" if _NEEDS_A_SHELL.search(command) else command.strip()
        return markup.notice(f"To see the bad value and its line, run `!{program} run {watched}`", markup.BAD)

    def _stop(self) -> None:
        if self._tap:
            self._tap.remove()

    def _read(self, text: str) -> int:
        assert self._tap
        if not self._failed:
            seen = self._line + text
            if _ERROR in seen or assert_text.split(seen)[1]:
                self._failed, seen = self._running_command(), ""
            self._line = seen.rpartition("\n")[2][-_LONGEST_LINE:]
        return self._tap.pass_on(text)

    def _running_command(self) -> str | None:
        """The command as it was typed, or None if the cell's own code is printing."""
        frame = next(filter(self._program.runs_in, stack(sys._getframe())), None)
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() if frame else ""
        if call := re.fullmatch(r"get_ipython\(\)\.system\((.*)\)", line):
            with contextlib.suppress(ValueError, SyntaxError):
                return str(ast.literal_eval(call[1]))
        return None
