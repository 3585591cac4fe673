"""The worker's side of the pipe to the caller: one JSON event a line."""

from __future__ import annotations

import io
import json
import os
import threading
import types
from typing import Any


class Channel:
    """Sends events to the caller. It takes over the process's standard output."""

    def __init__(self) -> None:
        self._pipe = os.dup(1)
        os.dup2(2, 1)  # whatever native code prints must not land among the events
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def send(self, event: str, **fields: Any) -> None:
        # The leading newline ends any line that a killed process left unfinished.
        data = memoryview(b"\n" + json.dumps({"event": event, **fields}).encode() + b"\n")
        with self._lock:
            while data:
                data = data[os.write(self._pipe, data) :]


class Output(io.TextIOBase):
    """Stands in for sys.stdout or sys.stderr."""

    encoding = "utf-8"
    _PIECE = 300  # even when escaped, this fits one atomic write, so DataLoader workers can share the pipe

    def __init__(self, channel: Channel, name: str) -> None:
        self._channel, self._name = channel, name

    def write(self, text: str) -> int:
        for start in range(0, len(text), self._PIECE):
            self._channel.send("stream", name=self._name, text=text[start : start + self._PIECE])
        return len(text)

    @property
    def buffer(self) -> Any:  # type: ignore[override]
        return types.SimpleNamespace(
            write=lambda data: self.write(bytes(data).decode(errors="replace")), flush=self.flush
        )

    def reconfigure(self, **_: Any) -> None:
        """Does nothing. Scripts ask for line buffering or UTF-8, which they have already."""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2
