"""Saved state on disk: at most two files for each notebook, in a folder that only the user can read."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from .archive import Archive, Unreadable
from .scratch import is_ours

KEPT_DAYS = 14
_DAYS = {".state": KEPT_DAYS, ".previous": KEPT_DAYS, ".restored": 1, ".partial": 1}
_DAY = 24 * 3600


def default_folder() -> Path:
    base = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache") / "cudadoctor"


class Store:
    def __init__(self, folder: Path, notebook: str) -> None:
        self.folder = folder
        self._stem = hashlib.sha256(notebook.encode()).hexdigest()[:24]
        self.newest = folder / f"{self._stem}.state"
        self.previous = folder / f"{self._stem}.previous"
        self._restored = folder / f"{self._stem}.restored"

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.newest, self.previous) if path.exists()]

    @property
    def is_waiting(self) -> bool:
        return self.newest.exists() and not self._restored.exists()

    def save(self, write: Callable[[IO[bytes]], None], replace: bool) -> None:
        """Atomically. Unless `replace`, an earlier state that was never fully restored is kept beside it."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_ours(self.folder.resolve()):
            raise PermissionError(f"{self.folder} belongs to another user")
        self.folder.chmod(0o700)
        handle, partial = tempfile.mkstemp(".partial", self._stem, self.folder)
        try:
            with os.fdopen(handle, "wb") as file:
                write(file)
            if self.is_waiting and not replace:
                self.newest.replace(self.previous)
            self._restored.unlink(missing_ok=True)
            os.replace(partial, self.newest)
        finally:
            Path(partial).unlink(missing_ok=True)

    def open(self, path: Path) -> Archive:
        # Loading a pickle runs code, so nobody else may have been able to write it.
        for checked in (path, self.folder.resolve()):
            if not is_ours(checked):
                raise Unreadable(f"{checked} belongs to another user")
            if os.name != "nt" and checked.stat().st_mode & 0o022:
                raise Unreadable(f"other users can write to {checked}")
        return Archive(path)

    def mark_restored(self) -> None:
        self._restored.touch()

    def delete(self) -> None:
        for path in (self.newest, self.previous, self._restored):
            path.unlink(missing_ok=True)

    def sweep(self) -> None:
        """Remove what is old, from every notebook: restored or half-written files after a day."""
        for path in self.folder.glob("?" * len(self._stem) + "*.*"):
            with contextlib.suppress(OSError):
                age = time.time() - path.stat().st_mtime
                if age > _DAYS.get(path.suffix, math.inf) * _DAY:
                    if path.suffix == ".restored":
                        path.with_suffix(".state").unlink(missing_ok=True)
                    path.unlink()
