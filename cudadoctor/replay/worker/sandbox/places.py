"""A scratch folder laid over the file system: writes land in it, and reads look there first."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import threading
from collections.abc import Iterator
from os.path import normcase
from typing import Any


class _Thread(threading.local):
    direct = False
    reads: list[str] | None = None


_thread = _Thread()


def _error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


class Places:
    """Where each of the user's paths really leads. Call its methods within `direct()`, where `os` is the real one."""

    def __init__(self) -> None:
        self.scratch = ""
        self._upper = ""
        self._hidden: set[str] = set()
        """Real paths that the cell has deleted, with everything below them. Each is as `normcase` gives it."""
        self._is_blank = True

    def activate(self, scratch: str) -> None:
        self.scratch = os.path.realpath(scratch)
        self._upper = os.path.join(self.scratch, "files")

    @property
    def applies(self) -> bool:
        return bool(self.scratch) and not _thread.direct

    @contextlib.contextmanager
    def direct(self, direct: bool = True) -> Iterator[None]:
        outer, _thread.direct = _thread.direct, direct
        try:
            yield
        finally:
            _thread.direct = outer

    @contextlib.contextmanager
    def noting_reads(self) -> Iterator[list[str]]:
        """Gives a list, to which each file that this thread opens is added."""
        _thread.reads = reads = list[str]()
        try:
            yield reads
        finally:
            _thread.reads = None

    def note_read(self, path: Any) -> None:
        if _thread.reads is not None:
            _thread.reads.append(os.fsdecode(path))

    def may_have_missed_a_file(self, error: str) -> bool:
        """Whether this error may come from native code that looked for a file which only the overlay has."""
        with self.direct():
            written = {name for _, _, names in os.walk(self._upper) for name in names}
        return any(re.search(rf"(?<![\w.]){re.escape(name)}(?![\w])", error) for name in written if "." in name)

    def is_free(self, path: str) -> bool:
        """Whether an absolute path may be written as it stands."""
        is_device = path.startswith(("/dev/", "/proc/", "\\\\.\\")) and not path.startswith("/dev/shm/")
        return is_device or (path + os.sep).startswith(self.scratch + os.sep)

    def visible(self, path: str) -> str:
        """The cell's name for an absolute path, which may be one in the overlay."""
        if not (path + os.sep).startswith(self._upper + os.sep):
            return path
        rest = path[len(self._upper) :] or os.sep
        return rest if os.name != "nt" else rest[1] + ":" + (rest[2:] or os.sep)

    def _canonical(self, path: Any, follow: bool) -> str:
        absolute = self.visible(os.path.abspath(os.fsdecode(path)))
        if self.is_free(absolute):
            return absolute
        folder, name = os.path.split(absolute)
        own = os.path.join(os.path.realpath(folder), name)
        replaced = self._is_hidden(own) or os.path.lexists(self._shadow(own))
        return os.path.realpath(own) if follow and not replaced else own

    def _shadow(self, path: str) -> str:
        if self.is_free(path):
            return path
        drive, rest = os.path.splitdrive(path)
        return os.path.join(self._upper, drive.strip(":\\"), rest.lstrip(os.sep))

    def _is_hidden(self, path: str) -> bool:
        path = normcase(path)
        while self._hidden and path not in self._hidden:
            path, name = os.path.split(path)
            if not name:
                return False
        return bool(self._hidden)

    def for_reading(self, path: Any, follow: bool = True) -> Any:
        if self._is_blank and not os.path.isdir(self._upper):  # a DataLoader's worker may have made it
            return path
        own = self._canonical(path, follow)
        shadow = self._shadow(own)
        if self._is_hidden(own) or (os.path.lexists(shadow) and not (os.path.isdir(shadow) and os.path.isdir(own))):
            return shadow
        return own if os.getcwd().startswith(self._upper) else path

    def exists(self, path: Any) -> bool:
        return os.path.lexists(self.for_reading(path, follow=False))

    def for_writing(self, path: Any, keep: bool = True, follow: bool = True) -> str:
        """The place in the overlay for a path. `keep` brings the present contents along."""
        own = self._canonical(path, follow)
        shadow, self._is_blank = self._shadow(own), False
        if shadow == own or os.path.lexists(shadow):
            return shadow
        if not os.path.isdir(self.for_reading(os.path.dirname(own))):
            raise _error(errno.ENOENT, path)
        os.makedirs(os.path.dirname(shadow), exist_ok=True)
        if not self._is_hidden(own):
            if os.path.isdir(own) and not os.path.islink(own):
                os.mkdir(shadow)
            elif keep and os.path.islink(own):
                os.symlink(self.for_writing(own), shadow)
            elif keep and os.path.isfile(own):
                shutil.copy2(own, shadow)
        return shadow

    def changes(self, folder: Any) -> bool:
        """Whether listing this folder as it really is could give the wrong names."""
        own = self._canonical(folder, follow=True)
        hides = self._is_hidden(own) or any(os.path.dirname(path) == normcase(own) for path in self._hidden)
        return hides or os.path.isdir(self._shadow(own)) or os.getcwd().startswith(self._upper)

    def names_in(self, path: Any) -> list[str]:
        own = self._canonical(path, follow=True)
        shadow = self._shadow(own)
        names = os.listdir(self.for_reading(path))
        if os.path.isdir(shadow):
            names += os.listdir(shadow)
        spellings = {normcase(name): name for name in reversed(names)}  # a file keeps the name that it had
        names = [spellings[key] for key in dict.fromkeys(map(normcase, names))]
        return [name for name in names if self._is_blank or self.exists(os.path.join(own, name))]

    def make_folder(self, path: Any, mode: int = 0o777) -> None:
        if self.exists(path):
            raise _error(errno.EEXIST, path)
        os.mkdir(self.for_writing(path, follow=False), mode)

    def remove(self, path: Any) -> None:
        """A file, or a folder with all that is in it."""
        if not self.exists(path):
            raise _error(errno.ENOENT, path)
        own = self._canonical(path, follow=False)
        shadow, self._is_blank = self._shadow(own), False
        if os.path.isdir(shadow) and not os.path.islink(shadow):
            shutil.rmtree(shadow)
        elif os.path.lexists(shadow):
            os.unlink(shadow)
        if shadow != own:
            self._hidden.add(normcase(own))

    def move(self, source: Any, target: Any) -> None:
        if not self.exists(source):
            raise _error(errno.ENOENT, source)
        if normcase(self._canonical(source, follow=False)) == normcase(self._canonical(target, follow=False)):
            return
        if os.path.isdir(self.for_reading(target, follow=False)) and self.names_in(target):
            raise _error(errno.ENOTEMPTY, target)
        os.replace(self.bring_up(source), self.for_writing(target, keep=False, follow=False))
        self._hidden |= {
            normcase(self._canonical(source, follow=False)),
            normcase(self._canonical(target, follow=False)),
        }

    def bring_up(self, path: Any) -> str:
        shadow = self.for_writing(path, follow=False)
        if os.path.isdir(shadow) and not os.path.islink(shadow):
            for name in self.names_in(path):
                self.bring_up(os.path.join(os.fsdecode(path), name))
        return shadow


PLACES = Places()
