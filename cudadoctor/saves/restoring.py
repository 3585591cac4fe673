"""Brings saved variables back into a fresh kernel."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from ..archive.loader import Loader
from ..archive.manifest import StoredBlock, StoredSpan
from ..archive.reader import Archive
from ..moment.copies.blocks import CHUNK
from ..moment.copies.mirror import Key, key_of
from ..moment.roots import Root
from ..moment.training.steps import keys_of
from ..objects.buffers import as_bytes, bytes_of
from ..objects.records import Record, Status
from ..objects.referents import reachable, tensors_in
from ..objects.substitutes import Inert, Missing, Unavailable
from ..objects.table import is_imported
from ..program import Program
from ..words import listed
from .surroundings import Surroundings

if TYPE_CHECKING:
    import torch

_DEFINED_SINCE = "You have defined it again since the restart. Add `--overwrite` to replace it with the saved one."
_SHARES = "It shares tensors with the saved {}, which you have defined again. Add `--overwrite` to restore both."


class Variable(NamedTuple):
    """One row of the table that a restore shows."""

    name: str
    restored: bool
    kind: str
    note: str


class Restored(NamedTuple):
    """What a restore has done."""

    variables: list[Variable]
    notes: list[str]
    exhausted: bool
    """Whether the file has nothing more to give."""
    steps: dict[Key, int]


class _Restorer(Loader):
    replaying = False

    def __init__(self, archive: Archive, program: Program) -> None:
        super().__init__(archive, program)
        self.notes: list[str] = []
        self._blocks: dict[int, torch.UntypedStorage | str] = {}

    def read_blocks(self) -> None:
        """Reads all the blocks before any pickle runs, so that an altered file changes nothing."""
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            reads = []
            for at in sorted({span.block for span in self.manifest["spans"]}):  # the rest are another moment's
                block = self.manifest["blocks"][at]
                self._blocks[at] = storage = _allocate(block)
                if not isinstance(storage, str):
                    chunks = range(len(block["checksums"]))
                    reads += [pool.submit(self._read_chunk, block, number, storage) for number in chunks]
            for read in reads:
                read.result()

    def _read_chunk(self, block: StoredBlock, number: int, storage: torch.UntypedStorage) -> None:
        start = number * CHUNK
        target = as_bytes(storage)[start : start + CHUNK]
        if storage.is_cuda:
            staging = target.new_empty(len(target), device="cpu")
            self.archive.read_chunk(block, number, bytes_of(staging.untyped_storage()))
            target.copy_(staging)
        else:
            self.archive.read_chunk(block, number, bytes_of(storage)[start : start + CHUNK])

    def new_storage(self, span: StoredSpan) -> torch.UntypedStorage:
        storage = self._blocks[span.block]
        if isinstance(storage, str):
            raise Unavailable(storage)
        return storage if span.size == storage.nbytes() else storage[span.offset : span.offset + span.size]

    def steps(self) -> dict[Key, int]:
        """How many optimizer steps each loaded weight has had."""
        counts = self.manifest["steps"]
        return {key_of(self._storages[span]): steps for span, steps in counts if span in self._storages}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _allocate(block: StoredBlock) -> torch.UntypedStorage | str:
    """A storage for this block, or else the reason why there is none."""
    import torch

    if "missing" in block:
        return f"it holds a tensor or array that is gone: {block['missing']}"
    try:
        return torch.empty(block["size"], dtype=torch.uint8, device=block["device"]).untyped_storage()
    except (RuntimeError, AssertionError) as error:
        return f"it needs room on {block['device']} ({str(error).partition('.')[0]})"


def restore(archive: Archive, program: Program, overwrite: bool) -> Restored:
    """Restores the archive's variables.

    The caller has checked the Python version and set the environment, which come before torch is imported.
    """
    restorer = _Restorer(archive, program)
    surroundings = Surroundings(restorer)
    surroundings.before_the_gpu_starts()
    restorer.read_blocks()
    surroundings.before_loading()
    restorer.load()
    surroundings.import_again()

    names, before = sorted(name for name in restorer.values if Root.VARIABLE.has(name)), dict(program.namespace)
    held_back = {} if overwrite else _held_back(restorer, names)
    variables, exhausted = [], True
    for name in names:
        record = archive.records.get(name)
        variables.append(variable := _bring_back(restorer, name, record, held_back.get(name)))
        exhausted &= variable.restored or not (record and record.comes_back)
        if Root.WEIGHTS.named(name) in restorer.values:
            variables.append(variable := _bring_back_weights(restorer, name))
            exhausted &= variable.restored
    new = [value for name, value in program.namespace.items() if name not in before or before[name] is not value]
    if not all(map(is_imported, new)):
        surroundings.set_settings()
    later = archive.at_latest().records
    for name in archive.manifest["unfinished"]:
        hint = " `--latest` brings it back." if name in later and later[name].comes_back else ""
        variables.append(
            Variable(name, restored=False, kind="", note=f"Not restored: the failed cell created it.{hint}")
        )
    return Restored(variables, restorer.notes, exhausted, restorer.steps())


def _held_back(restorer: _Restorer, names: list[str]) -> dict[str, str]:
    """Why some variables must stay away. An optimizer without its own model would train weights that nobody sees."""
    namespace, values = restorer.program.namespace, restorer.values

    def storages(name: str) -> set[Key]:
        return set(keys_of(list(tensors_in(values[name], restorer.program))))

    defined = {name: storages(name) for name in names if name in namespace and namespace[name] is not values[name]}
    reasons = dict.fromkeys(defined, _DEFINED_SINCE)
    for name in set(names) - defined.keys() if any(defined.values()) else ():
        own = storages(name)
        if sharers := [other for other, its in defined.items() if own & its]:
            reasons[name] = _SHARES.format(listed(sharers))
    return reasons


def _bring_back(restorer: _Restorer, name: str, record: Record | None, why_held_back: str | None) -> Variable:
    value, namespace = restorer.values[name], restorer.program.namespace
    kind = "" if type(value) in (Missing, Inert) else type(value).__name__
    note = f"It {record.why}." if record and record.status is not Status.WHOLE else ""
    if record and not record.comes_back:
        return Variable(name, restored=False, kind=kind, note=note)
    if why := "it belonged to the old kernel" if type(value) is Inert else restorer.what_is_missing(value):
        return Variable(name, restored=False, kind=kind, note=f"Not restored: {why}.")
    if why_held_back:
        return Variable(name, restored=False, kind=kind, note=why_held_back)
    namespace[name] = value
    if (
        not note
        and restorer.has_inert_parts
        and Inert in (type(part) for part, _ in reachable([value], restorer.program))
    ):
        note = "A widget, tracker, thread or open file inside it belonged to the old kernel, and now does nothing."
    return Variable(name, restored=True, kind=kind, note=note)


def _bring_back_weights(restorer: _Restorer, model: str) -> Variable:
    """Restores a lost model's weights, under a name that is free."""
    weights, name = restorer.values[Root.WEIGHTS.named(model)], f"{model}_weights"
    while name in restorer.program.namespace or name in restorer.values:
        name += "_"
    if why := restorer.what_is_missing(weights):
        return Variable(name, restored=False, kind="dict", note=f"Not restored: {why}.")
    restorer.program.namespace[name] = {path: tensor.detach() for path, tensor in weights.items()}
    how = f"Build `{model}` again, then run `{model}.load_state_dict({name}, strict=False)`"
    return Variable(name, restored=True, kind="dict", note=f"These are the trained weights of `{model}`. {how}.")
