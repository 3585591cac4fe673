"""A state as one file. docs/saved-state.md describes the format."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import linecache
import os
import pickle
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ..moment.copies.blocks import CHUNK, Block
from ..moment.process import modules
from ..moment.roots import own_name
from ..moment.weights import Stored, Weights, weights_in
from ..objects.buffers import address_of
from ..objects.records import Record, Status

if TYPE_CHECKING:
    from ..moment.state import State

FORMAT = 2
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_MAGIC = b"cudadoctor state"
_HEADER = struct.Struct("<16sI")
_FOOTER = struct.Struct("<QI")
_ALIGNMENT = 64
DAMAGED = "it is damaged, or was altered after it was written"


class Unreadable(Exception):
    """Says why, for the user."""


class Damaged(Unreadable):
    """A file whose bytes are not those that were written."""


class _Section:
    """A stretch of the file that is being written, with a checksum for each chunk of it."""

    def __init__(self, file: IO[bytes], is_checked: bool) -> None:
        self._file, self._is_checked = file, is_checked
        self.entry: dict[str, Any] = {"start": file.tell(), "size": 0, "checksums": []}

    def write(self, data: Any) -> None:
        # Not a PickleBuffer of every view: Python can crash as it collects one that an error's traceback holds.
        rest = data.raw() if type(data) is pickle.PickleBuffer else memoryview(data).cast("B")
        checksums = self.entry["checksums"]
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


class Writer:
    """Writes one or more states, which share their blocks, and then the manifest."""

    def __init__(self, file: IO[bytes], names_files: bool = False) -> None:
        """With `names_files`, the mirror's files are named and not copied, and nothing is checksummed."""
        self._file, self._names_files = file, names_files
        self._entries: list[dict[str, Any]] = []
        self._numbers: dict[Any, int] = {}
        self._blocks: list[Block] = []  # so that no other owner can take the address of one that was written
        file.write(_HEADER.pack(_MAGIC, FORMAT))

    def state(self, state: State) -> dict[str, Any]:
        """Writes a state, and returns its keys of the manifest."""
        from .writing import write_variables  # here, since cloudpickle is not needed to load the extension

        pickles = _Section(self._file, is_checked=not self._names_files)
        written, spans, steps = write_variables(state, pickles.clear), state.graph.spans, state.checkpoint.steps
        numbers = list(map(self._number, written.blocks))
        blocks = dict(zip(spans, written.blocks))
        return {
            "records": written.records,
            "layers": [{"names": written.names} | pickles.entry],
            "spans": [[at, span.offset, span.size, own_name(span.variable)] for at, span in zip(numbers, spans)],
            "steps": [[at, steps[span.storage]] for at, span in enumerate(spans) if span.storage in steps],
            "weights": [] if state.is_for_replay else self.weights(weights_in(state.graph, blocks.__getitem__, steps)),
            "settings": self._section([pickle.dumps(state.checkpoint.settings, 5)]),
            "sources": {name: linecache.getlines(name) for name in state.graph.files},
            "submodules": modules.submodules(state.program),
            "path": [str(entry) for entry in sys.path],
        }

    def weights(self, weights: list[Weights]) -> list[dict[str, Any]]:
        return [one._asdict() | {"state": one.state and self._tagged(one.state)} for one in weights]

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """A context that leaves the file as it was if what is written within fails."""
        self._file.flush()
        end, count = self._file.tell(), len(self._entries)
        try:
            yield
            self._file.flush()
        except Exception:
            os.truncate(self._file.fileno(), end)  # first, since a seek writes what is still buffered
            self._file.seek(end)
            self._file.truncate()
            del self._entries[count:]
            raise

    def finish(self, manifest: dict[str, Any]) -> None:
        text = json.dumps(manifest | {"python": PYTHON, "blocks": self._entries}).encode()
        self._file.write(text + _FOOTER.pack(len(text), zlib.crc32(text)))

    def _tagged(self, value: Any) -> Any:
        """A value as JSON data. JSON has no tuples, and its keys are all texts."""
        if type(value) is Stored:
            return {"tensor": [self._number(value.block), *value[1:]]}
        if type(value) is dict:
            return {"dict": [[self._tagged(key), self._tagged(one)] for key, one in value.items()]}
        return {type(value).__name__: list(map(self._tagged, value))} if type(value) in (list, tuple) else value

    def _number(self, block: Block) -> int:
        """A block's number in the file. It is written when it is first met."""
        key = block if block.owner is None else (block.device, *address_of(block.owner))
        if key not in self._numbers:
            self._entries.append({"device": block.device, "size": block.size} | self._place(block))
            self._numbers[key] = len(self._entries) - 1
            self._blocks.append(block)
        return self._numbers[key]

    def _place(self, block: Block) -> dict[str, Any]:
        if missing := block.why_missing():
            return {"missing": missing}
        if self._names_files and block.path:
            return {"path": str(block.path)}
        if self._names_files:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        stored = self._section(block.chunks())
        if stored["size"] != block.size:
            raise OSError("the copy of a tensor was cut short")
        return stored

    def _section(self, chunks: Iterable[Any]) -> dict[str, Any]:
        section = _Section(self._file, is_checked=not self._names_files)
        for chunk in chunks:
            section.write(chunk)
        return section.entry


def write_for_replay(state: State, file: IO[bytes]) -> dict[str, Record]:
    """Writes a state for the worker, and returns each variable's record."""
    writer = Writer(file, names_files=True)
    writer.finish(manifest := writer.state(state))
    return manifest["records"]


class Archive:
    """A file of state, opened for reading."""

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
        self.is_latest = False

    def at_latest(self) -> Archive:
        """The same file, as far as the failed cell got. That is this one, if it has no such moment."""
        if "latest" not in self.manifest:
            return self
        latest = copy.copy(self)
        latest.manifest, latest.is_latest = self.manifest | self.manifest["latest"], True
        latest.records = _records(latest.manifest)
        return latest

    def require_this_python(self) -> None:
        if self.manifest["python"] != PYTHON:
            raise Unreadable(f"it was saved by Python {self.manifest['python']}, and this is Python {PYTHON}")

    def weights(self, verify: bool) -> list[Weights]:
        if "weights" not in self.manifest:
            raise Unreadable("an older cudadoctor made it. Restore it, run `%cudadoctor save`, and export that")

        @functools.cache
        def block(number: int) -> Block:
            entry = self.manifest["blocks"][number]
            path = self.path.with_name(Path(entry["path"]).name) if "path" in entry else self.path
            found = Block("cpu", entry["size"], path=path, start=entry.get("start", 0))
            if why := found.why_missing():
                raise Unreadable(f"a tensor is missing, because {why}")
            if verify and list(map(zlib.crc32, found.chunks())) != entry["checksums"]:
                raise Damaged(DAMAGED)
            return found

        def untagged(value: Any) -> Any:
            match value:
                case {"tensor": [number, *rest]}:
                    return Stored(block(number), *rest)
                case {"dict": pairs}:
                    return {untagged(key): untagged(one) for key, one in pairs}
                case {"list": items} | {"tuple": items}:
                    return (list if "list" in value else tuple)(map(untagged, items))
            return value

        return [Weights(**one | {"state": untagged(one["state"])}) for one in self.manifest["weights"]]

    def verify(self, most_bytes: int) -> None:
        """Raises Damaged if a checksum is wrong. It reads the pickles first, and then as many tensors as it may."""
        manifests = [self.manifest, self.at_latest().manifest]
        pickles = [section for one in manifests for section in (*one["layers"], one["settings"])]
        sections = {
            one["start"]: one
            for one in [*pickles, *manifests[0]["blocks"], *manifests[1]["blocks"]]
            if "checksums" in one
        }
        for section in sections.values():
            if section["size"] <= most_bytes:
                most_bytes -= len(self.read(section, verify=True))

    def read_chunk(self, section: dict[str, Any], number: int, into: memoryview, verify: bool = True) -> None:
        with self.path.open("rb") as file:
            file.seek(section["start"] + number * CHUNK)
            complete = file.readinto(into) == len(into)
        if not complete or (verify and zlib.crc32(into) != section["checksums"][number]):
            raise Damaged(DAMAGED)

    def read(self, section: dict[str, Any], verify: bool) -> bytearray:
        data = bytearray(section["size"])
        for number, start in enumerate(range(0, len(data), CHUNK)):
            self.read_chunk(section, number, memoryview(data)[start : start + CHUNK], verify)
        return data


def most_steps(manifest: dict[str, Any]) -> int:
    """The optimizer steps of the weights that have had the most."""
    return max((one["steps"] for one in manifest.get("weights", ())), default=0)


def _records(manifest: dict[str, Any]) -> dict[str, Record]:
    return {name: Record(Status(status), why) for name, (status, why) in manifest["records"].items()}


def _records_of_format_1(manifest: dict[str, Any]) -> dict[str, Record]:
    """The records of an old save.

    It called some variables lost that load all the same. Those get no record, so that loading them decides.
    """
    notes = {
        name: Record(Status.READ_LATE, f"was saved with this note: {note}") for name, note in manifest["notes"].items()
    }
    return {name: notes.get(name, Record(Status.WHOLE)) for name in manifest["safe"]}
