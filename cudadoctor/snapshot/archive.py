"""A snapshot as one file. docs/saved-state.md describes the format."""

from __future__ import annotations

import json
import linecache
import os
import pickle
import re
import struct
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from .blocks import CHUNK, Block
from .capture import Snapshot

FORMAT = 1
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_MAGIC = b"cudadoctor state"
_HEADER = struct.Struct("<16sI")
_FOOTER = struct.Struct("<QI")
_ALIGNMENT = 64


class Unreadable(Exception):
    """Says why, for the user."""


def write(snapshot: Snapshot, file: IO[bytes], details: dict[str, Any], for_worker: bool) -> None:
    """For the worker, the mirror's files are named instead of copied, and nothing is checksummed."""

    def section(chunks: Iterable[Any]) -> dict[str, Any]:
        start, checksums = file.tell(), []
        for chunk in chunks:
            file.write(chunk)
            checksums.append(0 if for_worker else zlib.crc32(chunk))
        return {"start": start, "size": file.tell() - start, "checksums": checksums}

    def pickled(data: bytes) -> dict[str, Any]:
        return section(memoryview(data)[start : start + CHUNK] for start in range(0, len(data), CHUNK))

    def entry(block: Block) -> dict[str, Any]:
        known = {"device": block.device, "size": block.size}
        if missing := block.why_missing():
            return known | {"missing": missing}
        if for_worker and block.path:
            return known | {"path": str(block.path)}
        if for_worker:
            file.write(bytes(-file.tell() % _ALIGNMENT))
        stored = section(block.chunks())
        if stored["size"] != block.size:
            raise OSError("the copy of a tensor was cut short")
        return known | stored

    file.write(_HEADER.pack(_MAGIC, FORMAT))
    blocks = {block: number for number, block in enumerate(dict.fromkeys(span.block for span in snapshot.spans))}
    manifest = details | {
        "python": PYTHON,
        "blocks": [entry(block) for block in blocks if block],
        "spans": [[blocks[span.block], span.offset, span.size, span.variable] for span in snapshot.spans],
        "layers": [{"key": layer.key, "names": layer.names} | pickled(layer.data) for layer in snapshot.layers],
        "settings": pickled(pickle.dumps(snapshot.settings, 5)),
        "failed": snapshot.failed,
        "sources": {name: linecache.getlines(name) for name in snapshot.files},
        "submodules": _imported_submodules(),
        "path": [str(entry) for entry in sys.path],
    }
    text = json.dumps(manifest).encode()
    file.write(text + _FOOTER.pack(len(text), zlib.crc32(text)))


def _imported_submodules() -> list[str]:
    """`import sklearn.metrics` binds only `sklearn`, and importing that again would not bring the rest."""
    cells = sys.modules["__main__"].__dict__.get("In")
    text = "\n".join(cells) if isinstance(cells, list) else ""
    statements = re.findall(r"(?m)\b(?:import|from) ([\w., ]+)", text)
    return sorted({name for one in statements for name in re.findall(r"\w+\.[\w.]+", one) if name in sys.modules})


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
