"""Folds a failed kernel's hundreds of assert lines into one. Other stderr passes through as it comes."""

from __future__ import annotations

import sys
import threading
import time
from typing import Any

from ..device import assert_text

_QUIET_SECONDS, _LONGEST_WAIT = 0.1, 2


class Folder:
    """ipykernel hands native stderr to `sys.stderr.write`, in chunks, from a thread of its own."""

    def __init__(self) -> None:
        self.families: dict[str, str] = {}
        """Each with the first of its lines."""
        self._stream: Any = None
        self._held: dict[int, str] = {}
        self._last_write = 0.0

    def start(self) -> None:
        """For each cell, since IPython puts `write` back after every one."""
        self.stop()
        self._stream, self._write = sys.stderr, sys.stderr.write
        self._stream.write = self._filter

    def stop(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None and stream.write == self._filter:
            stream.write = self._write
        while self._held:
            self._write(self._held.popitem()[1])

    def wait_for_stragglers(self) -> None:
        self._last_write = started = time.monotonic()
        while time.monotonic() < min(self._last_write + _QUIET_SECONDS, started + _LONGEST_WAIT):
            time.sleep(_QUIET_SECONDS / 4)

    def _filter(self, text: str) -> int:
        thread = threading.get_ident()
        if self._stream is None or thread == threading.main_thread().ident or not isinstance(text, str):
            return self._write(text)
        self._last_write = time.monotonic()
        *lines, rest = (self._held.pop(thread, "") + text).split("\n")
        passed, in_asserts = [], False
        for line in lines:
            before, assertion = assert_text.split(line)
            in_asserts = assertion is not None
            passed.append(before + (self._first_of_its_family(assertion) if assertion else "\n"))
        if rest and (in_asserts or assert_text.may_begin(rest)):
            self._held[thread], rest = rest, ""
        if shown := "".join(passed) + rest:
            self._write(shown)
        return len(text)

    def _first_of_its_family(self, assertion: str) -> str:
        family = assert_text.family(assertion)
        if family in self.families:
            return ""
        self.families[family] = assertion
        return f"cudadoctor: the GPU's assert lines say: {family}.\n"
