"""Turns an archive back into objects. One that fails to load becomes Missing, and the rest go on."""

from __future__ import annotations

import contextlib
import importlib
import io
import linecache
import pickle
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..moment.roots import Root
from ..objects import revive
from ..objects.referents import reachable
from ..objects.substitutes import Inert, Missing, Unavailable
from ..program import Program
from .file import Archive

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Loader:
    """Loads one archive. A subclass says where the bytes of tensors come from, and where they go."""

    replaying: bool

    def __init__(self, archive: Archive, program: Program) -> None:
        self.archive, self.manifest, self.program = archive, archive.manifest, program
        verify = not self.replaying
        self._pickles = [(entry, archive.read(entry, verify)) for entry in self.manifest["layers"]]
        self.settings = pickle.loads(archive.read(self.manifest["settings"], verify))
        self.values: dict[str, Any] = {}
        self.broken: dict[int, str] = {}
        """By id, objects that were made but whose state could not be set."""
        self.has_inert_parts = self._incomplete = False
        self._memos: dict[int, dict[int, Any]] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}

    def new_storage(self, block: int, offset: int, size: int, variable: str) -> torch.UntypedStorage:
        raise NotImplementedError

    def note(self, text: str) -> None:
        raise NotImplementedError

    def adopt(self, tensor: Tensor, like: Tensor) -> Tensor:
        """Takes note of a sparse tensor that has been built from `like` and its other parts."""
        return tensor

    def storage(self, span: int) -> torch.UntypedStorage:
        if span not in self._storages:
            self._storages[span] = self.new_storage(*self.manifest["spans"][span])
        return self._storages[span]

    def bulk(self, number: int) -> Any:
        """A large container of format 1, which wrote those ahead of the rest."""
        name = Root.BULK.named(number)
        return self.values[name] if name in self.values else Missing("a large container cannot be copied")

    def resolve(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("reviver", tag):
                return revive.BY_TAG[tag]
            case ("same", value):
                return value
            case ("shared", key, place):  # format 1 had several pickles
                return self._memos[key][place]
            case ("bulk", number):
                return self.bulk(number)
        return self.program.namespace

    def load(self) -> None:
        for name, lines in self.manifest["sources"].items():
            linecache.cache.setdefault(name, (sum(map(len, lines)), None, lines, name))
        made_before, inert_before = Missing.made, Inert.made
        token = revive.TARGET.set(self)
        try:
            while self._pickles:
                entry, data = self._pickles.pop(0)
                try:
                    self._load_pickle(entry, _Unpickler(data, self))
                except Exception:
                    self._load_pickle(entry, _TolerantUnpickler(data, self))
        finally:
            revive.TARGET.reset(token)
        self.values.update({name: Missing(reason) for name, reason in self.manifest.get("failed", {}).items()})
        self._incomplete = bool(self.broken) or Missing.made != made_before
        self.has_inert_parts = Inert.made != inert_before
        for name in self.manifest["submodules"]:
            if name.partition(".")[0] in sys.modules:
                with contextlib.suppress(Exception):  # using it will then say what is wrong
                    importlib.import_module(name)

    def what_is_missing(self, value: Any) -> str | None:
        """Why a loaded value is not whole, if it is not."""
        for item, _ in reachable([value], self.program) if self._incomplete else ():
            if type(item) is Missing:
                return item.why_missing
            if id(item) in self.broken:
                return self.broken[id(item)]
        return None

    def _load_pickle(self, entry: dict[str, Any], unpickler: Any) -> None:
        self.values.update([unpickler.load() for _ in entry["names"]])
        if self._pickles:
            self._memos[entry["key"]] = unpickler.memo.copy()


class _OurReferences:
    """What both unpicklers add to pickle's own: the loader's references, and the names of older formats."""

    def __init__(self, data: bytearray, loader: Loader) -> None:
        super().__init__(io.BytesIO(data))  # type: ignore[call-arg]
        self.loader = loader

    def persistent_load(self, reference: Any) -> Any:
        return self.loader.resolve(reference)

    def find_class(self, module: str, name: str) -> Any:
        return revive.named_in_format_1(module, name) or super().find_class(module, name)  # type: ignore[misc]


class _Unpickler(_OurReferences, pickle.Unpickler):
    """The usual, fast unpickler."""


def _reason(error: Exception) -> str:
    if isinstance(error, Unavailable):
        return str(error)
    return f"it could not be loaded ({type(error).__name__}: {str(error).partition(chr(10))[0][:200]})"


_Step = Callable[[Any], None]


def _making(step: _Step, operands: int) -> _Step:
    """Makes an opcode tolerant, if it replaces the top of the stack with a new object."""

    def tolerant(self: _TolerantUnpickler) -> None:
        taken = self.stack[-operands:]
        below = len(self.stack) - operands
        try:
            step(self)
        except Exception as error:
            arguments = taken[1] if type(taken[1]) is tuple else ()
            absent = [one for one in (taken[0], *arguments) if type(one) is Missing]
            reason = absent[0].why_missing if absent else _reason(error)
            if not absent and "set" in getattr(taken[0], "__name__", "") and len(arguments) == 2:
                self.loader.broken[id(arguments[0])] = reason  # a state setter, whose result is discarded
            self.stack[below:] = [Missing(reason)]

    return tolerant


def _filling(step: _Step, operands: int | None) -> _Step:
    """Makes an opcode tolerant, if it changes the object beneath its operands (or the mark, if that is None)."""

    def tolerant(self: _TolerantUnpickler) -> None:
        stack = self.metastack[-1] if operands is None else self.stack
        size = len(stack) - (operands or 0)
        try:
            step(self)
        except Exception as error:
            self.loader.broken[id(stack[size - 1])] = _reason(error)
            del stack[size:]

    return tolerant


def _build(self: _TolerantUnpickler) -> None:
    target, state = self.stack[-2:]
    if type(state) is dict and not hasattr(type(target), "__setstate__"):
        # pickle would ask the half-built object, and many a `__getattr__` then recurses for ever.
        revive.set_attributes(target, self.stack.pop())
    else:
        _STEPS[pickle.BUILD[0]](self)


_STEPS: dict[int, _Step] = pickle._Unpickler.dispatch  # type: ignore[assignment]


class _TolerantUnpickler(_OurReferences, pickle._Unpickler):
    """An unpickler that goes on past an object that fails.

    Much slower, so it runs only after the usual one has failed.
    """

    stack: list[Any]
    metastack: list[list[Any]]
    dispatch = _STEPS | {  # type: ignore[assignment]
        **{op[0]: _making(_STEPS[op[0]], 2) for op in (pickle.REDUCE, pickle.NEWOBJ, pickle.STACK_GLOBAL)},
        **{op[0]: _filling(_STEPS[op[0]], None) for op in (pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS)},
        pickle.NEWOBJ_EX[0]: _making(_STEPS[pickle.NEWOBJ_EX[0]], 3),
        pickle.APPEND[0]: _filling(_STEPS[pickle.APPEND[0]], 1),
        pickle.SETITEM[0]: _filling(_STEPS[pickle.SETITEM[0]], 2),
        pickle.BUILD[0]: _filling(_build, 1),
    }
