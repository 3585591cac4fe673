"""Sees what is written to a stream, for the length of a cell."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Tap:
    """Takes the place of a stream's `write`.

    A library such as wandb may wrap that again, and go on calling the tap. So each tap is used once, and keeps the
    `write` that it found.
    """

    def __init__(self, stream: Any, handler: Callable[[str], int]) -> None:
        self.pass_on: Callable[[str], int] = stream.write
        self._stream, self._handler = stream, handler
        stream.write = self._write

    def remove(self) -> None:
        self._handler = self.pass_on
        if self._stream.write == self._write:
            self._stream.write = self.pass_on

    def _write(self, text: str) -> int:
        return self._handler(text) if isinstance(text, str) else self.pass_on(text)
