"""A state as one file. docs/saved-state.md describes the format."""

from __future__ import annotations

import json
import linecache
import os
import pickle
import struct
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from . import modules
from .blocks import CHUNK, Block
from .records import Record, Status

if TYPE_CHECKING:
    from .state import State

FORMAT = 2
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_MAGIC = b"cudadoctor state"
_HEADER = struct.Struct("<16sI")
_FOOTER = struct.Struct("<QI")
_ALIGNMENT = 64


class Unreadable(Exception):
    """Says why, for the user."""


class _Section:
    """A stretch of the file that is being written, with a checksum for each chunk of it."""

    def __init__(self, file: IO[bytes], is_checked: bool) -> None:
        self._file, self._is_checked = file, is_checked
        self.entry: dict[str, Any] = {"start": file.tell(), "size": 0, "checksums": []}

    def write(self, data: Any) -> None:
        rest, checksums = pickle.PickleBuffer(data).raw(), self.entry["checksums"]
        while len(rest):
            filled = self.entry["size"] % CHUNK
            part, rest = rest[: CHUNK - filled], rest[CHUNK - filled :]
            self._file.write(part)
            so_far = checksums.pop() if filled else 0
            checksums.append(zlib.crc32(part, so_far) if self._is_checked else 0)
            self.entry["size"] += len(part)

    def clear(self) -> _Section:
        self._file.seek(self.entry["start"])
        self._file.truncate()
        self.entry |= {"size": 0, "checksums": []}
        return self


def write(state: State, file: IO[bytes], details: dict[str, Any]) -> dict[str, Record]:
    """Returns each variable's record. For a replay, the mirror's files are named, and nothing is checksummed."""
    from .writing import write_variables  # here, since cloudpickle is not needed to load the extension

    def section(chunks: Iterable[Any]) -> dict[str, Any]:
        one = _Section(file, is_checked=not state.is_for_replay)
        for chunk in chunks:
            one.write(chunk)
        return one.entry

    def entry(block: Block) -> dict[str, Any]:
        known = {"device": block.device, "size": block.size}
        if missing := block.why_missing():
            return known | {"missing": missing}
        if state.is_for_replay and block.path:
            return known | {"path": str(block.path)}
        if state.is_for_replay:
            file.write(bytes(-file.tell() % _ALIGNMENT))
        stored = section(block.chunks())
        if stored["size"] != block.size:
            raise OSError("the copy of a tensor was cut short")
        return known | stored

    file.write(_HEADER.pack(_MAGIC, FORMAT))
    pickles = _Section(file, is_checked=not state.is_for_replay)
    written = write_variables(state, pickles.clear)
    numbers = {block: number for number, block in enumerate(dict.fromkeys(written.blocks))}
    spans = zip(written.blocks, state.graph.spans)
    manifest = details | {
        "python": PYTHON,
        "records": written.records,
        "layers": [{"names": written.names} | pickles.entry],
        "blocks": list(map(entry, numbers)),
        "spans": [[numbers[block], span.offset, span.size, span.variable.rpartition(":")[2]] for block, span in spans],
        "settings": section([pickle.dumps(state.checkpoint.settings, 5)]),
        "sources": {name: linecache.getlines(name) for name in state.graph.files},
        "submodules": modules.submodules(state.program),
        "path": [str(entry) for entry in sys.path],
    }
    text = json.dumps(manifest).encode()
    file.write(text + _FOOTER.pack(len(text), zlib.crc32(text)))
    return written.records


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            header, size = file.read(_HEADER.size), os.fstat(file.fileno()).st_size
            if size < _HEADER.size + _FOOTER.size or not header.startswith(_MAGIC):
                raise Unreadable("it is cut short, or is not a cudadoctor file")
            version = _HEADER.unpack(header)[1]
            if not 1 <= version <= FORMAT:
                raise Unreadable(f"it has format {version}, and this cudadoctor reads up to {FORMAT}; upgrade it")
            file.seek(size - _FOOTER.size)
            length, checksum = _FOOTER.unpack(file.read())
            file.seek(max(size - _FOOTER.size - length, 0))
            text = file.read(length) if length < size else b""
        if not text or zlib.crc32(text) != checksum:
            raise Unreadable("it has been cut short or altered")
        self.manifest: dict[str, Any] = json.loads(text)
        self.records = _records_of_format_1(self.manifest) if version == 1 else _records(self.manifest)

    def read_chunk(self, section: dict[str, Any], number: int, into: memoryview, verify: bool = True) -> None:
        with self.path.open("rb") as file:
            file.seek(section["start"] + number * CHUNK)
            complete = file.readinto(into) == len(into)
        if not complete or (verify and zlib.crc32(into) != section["checksums"][number]):
            raise Unreadable("it has been altered since it was written")

    def read(self, section: dict[str, Any], verify: bool) -> bytearray:
        data = bytearray(section["size"])
        for number, start in enumerate(range(0, len(data), CHUNK)):
            self.read_chunk(section, number, memoryview(data)[start : start + CHUNK], verify)
        return data


def _records(manifest: dict[str, Any]) -> dict[str, Record]:
    return {name: Record(Status(status), why) for name, (status, why) in manifest["records"].items()}


def _records_of_format_1(manifest: dict[str, Any]) -> dict[str, Record]:
    """It called some variables lost that load all the same. Those get no record, so that loading them decides."""
    notes = {
        name: Record(Status.READ_LATE, f"was saved with this note: {note}") for name, note in manifest["notes"].items()
    }
    return {name: notes.get(name, Record(Status.WHOLE)) for name in manifest["safe"]}
