"""The entries for open files and databases."""

from __future__ import annotations

import io
import os
import sqlite3
import sys
from typing import Any

from ..kinds import Form, Kind
from ..recipes import TARGET, Reader, Recipe, tagged
from ..records import Record, Status
from ..substitutes import CannotCopy, Inert, inert
from ..table import Entry

_LAYERS = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_LARGEST_DUMP = 16 << 20
_WAS_WRITING = Record(
    Status.WITHOUT_A_PART, "held a file that was open for writing. That part now does nothing, so open the file again"
)


class File(Entry):
    """A plain file, which is opened again at its position. One that was open for writing is not, but in a replay."""

    types = (io.FileIO, *_LAYERS)
    is_early = True

    def capture(self, opened: Any, kind: Kind, reader: Reader) -> Recipe:
        for name in ("stdout", "stderr"):
            if opened is getattr(sys, name) or opened is getattr(sys, f"__{name}__"):
                return Recipe(self.revive_stream, (name,))
        raw = opened
        while type(raw) in _LAYERS:
            raw = raw.buffer if type(raw) is io.TextIOWrapper else raw.raw
        if type(raw) is io.FileIO and raw.closed:
            return Recipe(self.revive_closed)
        if type(raw) is not io.FileIO or not isinstance(raw.name, (str, os.PathLike)) or not raw.seekable():
            raise CannotCopy("it is not a plain file")
        binary = "" if kind.cls is io.TextIOWrapper else "b"
        path = os.path.abspath(raw.name)
        encoding = getattr(opened, "encoding", None)
        if raw.writable():
            return Recipe(self.revive, (path, "a" + binary + "+" * raw.readable(), encoding, None), loss=_WAS_WRITING)
        return Recipe(self.revive, (path, "r" + binary, encoding, opened.tell()))

    @staticmethod
    @tagged("file")
    def revive(path: str, mode: str, encoding: str | None, position: int | None) -> Any:
        """Opens a file again. `position` is None for one that was open for writing."""
        if position is None and not TARGET.get().replaying:
            return Inert()
        reopened = open(path, mode, encoding=encoding)  # noqa: SIM115
        if position is not None:
            reopened.seek(position)
        return reopened

    @staticmethod
    @tagged("stream")
    def revive_stream(name: str) -> Any:
        return getattr(sys, name)

    @staticmethod
    @tagged("closed_file")
    def revive_closed() -> Any:
        with io.StringIO() as closed:
            return closed


class OtherFile(File):
    """A file of any other class, such as gzip's. It comes back only if it is closed, or is the standard output."""

    bases = ("_io._IOBase",)
    is_early = False

    def covers(self, kind: Kind) -> bool:
        return not issubclass(kind.cls, (io.BytesIO, io.StringIO))

    def capture(self, opened: Any, kind: Kind, reader: Reader) -> Recipe:
        if opened.closed and opened not in (sys.stdout, sys.stderr):
            return Recipe(self.revive_closed)
        return super().capture(opened, kind, reader)


class KernelOutput(OtherFile):
    """A kernel's standard output, which leads to the whole kernel."""

    bases = ("ipykernel.OutStream",)
    form = Form.BOUNDARY
    when_gone = inert()


class Database(Entry):
    """A connection to an SQLite database."""

    types = (sqlite3.Connection,)

    def capture(self, connection: sqlite3.Connection, kind: Kind, reader: Reader) -> Recipe:
        cursor = sqlite3.Cursor(connection)  # one without the user's row factory
        (_, _, path), *_ = cursor.execute("PRAGMA database_list")  # a SELECT would write to the file's index
        if path and not connection.in_transaction:
            return Recipe(self.revive, (path, None, connection.row_factory))
        if path and os.path.getsize(path) > _LARGEST_DUMP:
            raise CannotCopy("it is in the middle of a transaction")
        return Recipe(self.revive, (path, "\n".join(connection.iterdump()), connection.row_factory))

    @staticmethod
    @tagged("database")
    def revive(path: str, dump: str | None, row_factory: Any) -> sqlite3.Connection:
        connection = sqlite3.connect(path if dump is None else ":memory:", check_same_thread=False)
        if dump is not None:
            connection.executescript(dump)
        connection.row_factory = row_factory
        return connection
