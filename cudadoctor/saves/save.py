"""One file of saved state, and the label beside it, which says whose it is and whether it has been restored."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path

from ..archive.contents import Contents, contents_of
from ..archive.reader import Archive, Damaged, Unreadable
from ..machine import scratch
from .owners import Owner

KEPT_DAYS = 14
DAY = 24 * 3600
_MOST_VERIFIED = 256 << 20


class Save:
    """One save on disk."""

    def __init__(self, path: Path) -> None:
        """Raises OSError if there is no such file."""
        status = path.stat()
        self.path, self.time = path, status.st_mtime
        self.holds_only_weights = path.name == scratch.SURVIVING_WEIGHTS
        """Then it is what a killed kernel has left, and its folder belongs to it."""
        self.size = (
            sum(one.stat().st_size for one in path.parent.iterdir()) if self.holds_only_weights else status.st_size
        )
        self.owner: Owner | None = None
        self._is_damaged = False
        self.is_restored = path.suffix == ".state" and path.with_suffix(".restored").exists()  # as it once was marked
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            label = json.loads(label_of(path).read_bytes())
            self.owner, self.is_restored = Owner(**label["owner"]), label["restored"]
            self._is_damaged = label.get("damaged", False)

    @property
    def expires(self) -> float:
        return self.time + KEPT_DAYS * DAY

    def open(self) -> Archive:
        # Loading a pickle runs code, so nobody else may have been able to write it.
        path = self.path.resolve()
        if not scratch.is_ours(path):
            raise Unreadable(f"{path} belongs to another user")
        for checked in (path, path.parent) if self.owner else (path,):  # a copy may be anywhere
            if os.name != "nt" and checked.stat().st_mode & 0o022:
                raise Unreadable(f"other users can write to {checked}")
        return Archive(path)

    @functools.cached_property
    def contents(self) -> Contents | str:
        """What it holds, or else why the file cannot be used."""
        if self._is_damaged:
            return str(Damaged())
        try:
            return contents_of(self.open())
        except (Unreadable, OSError) as error:
            return str(error)

    @property
    def steps(self) -> int:
        return 0 if isinstance(self.contents, str) else self.contents.steps

    def look_for_damage(self) -> None:
        """Marks the save if it is damaged.

        A large file is read only in part, since the user is waiting. A restore finds the rest.
        """
        try:
            self.open().verify(_MOST_VERIFIED)
        except Damaged:
            self.mark_as_damaged()
        except (Unreadable, OSError):
            pass  # `contents` says why

    def mark_as_damaged(self) -> None:
        self._is_damaged, self.contents = True, str(Damaged())
        if self.owner:
            self.relabel(self.owner, self.is_restored)

    def relabel(self, owner: Owner, is_restored: bool) -> None:
        self.owner, self.is_restored = owner, is_restored
        with contextlib.suppress(OSError):
            write_label(self.path, owner, is_restored, self._is_damaged)

    def delete(self) -> None:
        _ = self.contents  # so that it can still be described
        if self.holds_only_weights:
            scratch.remove(self.path.parent)
        old_mark = [self.path.with_suffix(".restored")] if self.path.suffix == ".state" else []
        for path in (self.path, label_of(self.path), *old_mark):
            path.unlink(missing_ok=True)


def label_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def write_label(path: Path, owner: Owner, is_restored: bool = False, is_damaged: bool = False) -> None:
    with scratch.replacing(label_of(path)) as file:
        file.write(json.dumps({"owner": owner._asdict(), "restored": is_restored, "damaged": is_damaged}).encode())
