"""Pickles twins, and whatever had to be kept by reference. It notes what each object loses on the way."""

from __future__ import annotations

import contextlib
import importlib
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import IO, Any

import cloudpickle

from ..libraries import module_of
from ..moment.walk import Walk
from ..objects import pure, reducers, revive
from ..objects.kinds import Form, Kind, kind_finder
from ..objects.records import Record, Status
from ..objects.substitutes import CannotCopy, Inert, Missing, Sealed
from ..program import MAIN, globals_of_module, is_users_module
from .twins import Twins, unsealed

_SMALLEST_SPAN = 4096
_DID_NOTHING = "held a widget, a tracker or a thread of the old kernel. That part now does nothing"
_UNHASHABLE = Record(Status.LOST, "holds a dict or a set whose keys cannot be copied")
_WAS_WRITING = "held a file that was open for writing. That part now does nothing, so open the file again"


class Pickler(cloudpickle.Pickler):
    """cloudpickle's pickler, with our ways for what that cannot do."""

    most_items = math.inf

    def __init__(self, file: IO[bytes], walk: Walk, twins: Twins, for_replay: bool) -> None:
        super().__init__(file, protocol=5)
        self.program, self.variable = walk.program, ""
        self.span_of, self.meet_code, self.meet_module = walk.span_of, walk.meet_code, walk.meet_module
        self.flaws: dict[int, Record] = {}
        """By the id of the object that has them."""
        self.parts: dict[int, Any] = {}
        """By id, what each object was pickled as. The memo keeps all these objects alive."""
        self.doubts: dict[int, Record] = {}
        """By id, the kept objects that may have changed."""
        self.large: dict[int, dict[int, Any]] = {}
        """By the id of each large container, the objects in it that may matter to its record."""
        self._inside: dict[int, Any] | None = None
        self._walk, self._twins, self._for_replay, self._kind_of = walk, twins, for_replay, kind_finder()
        self._ways: dict[type, Callable[[Any], Any]] = {}
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._twin_ids: set[int] = set()
        self._references: dict[int, Any] = {id(reviver): ("reviver", tag) for tag, reviver in revive.BY_TAG.items()}
        self._references[id(self.program.namespace)] = ("namespace",)

    def learn_twins(self) -> None:
        """Has each original that turns up inside a kept object written as its twin."""
        self._twin_ids.update(map(id, self._twins.objects))
        self.flaws |= dict.fromkeys(map(id, self._twins.incomplete), _UNHASHABLE)
        for original in self._walk.met:
            twin = self._twins.of(self._walk.links[id(original)])
            if unsealed(twin) is not original:
                self._references[id(original)] = "same", twin

    def twin_for(self, item: Any) -> Any:
        reference = self._references.get(id(item))
        return reference[1] if reference and reference[0] == "same" else item

    @contextlib.contextmanager
    def writing_large(self, container: Any) -> Iterator[None]:
        self._inside = self.large[id(container)] = {}
        yield
        self._inside = None

    def close(self) -> None:
        self.clear_memo()
        self.__dict__.clear()

    def persistent_id(self, item: Any) -> Any:
        identity = id(item)
        reference = self._references.get(identity)
        if self._inside is not None and (reference or identity in self._twin_ids or identity in self.parts):
            self._inside[identity] = item
        return reference

    def reducer_override(self, item: Any) -> Any:
        cls = type(item)
        way = self._ways.get(cls) or self._ways.setdefault(cls, self._choose(self._kind_of(cls)))
        is_twin = id(item) in self._twin_ids
        try:
            link = None if is_twin else self._walk.graph.proven_link(item)
            twin = item if link is None else self._twins.of(link)
            reduced = way(item) if twin is item or unsealed(twin) is item else (revive.same, (twin,))
        except RecursionError:
            raise
        except Exception as error:
            why = "" if str(error).startswith("cannot pickle") else f" ({str(error).partition(chr(10))[0][:200]})"
            reduced = Missing, (f"holds a `{cls.__name__}`, which cannot be copied{why}", self.variable)
        if type(reduced) is tuple:
            self._note(item, reduced, is_twin)
        return reduced

    def _note(self, item: Any, reduced: tuple[Any, ...], is_twin: bool) -> None:
        build, arguments = reduced[:2]
        if build is Missing:
            self.flaws[id(item)] = Record(Status.LOST, arguments[0])
        elif build is Inert:
            self.flaws[id(item)] = Record(Status.WITHOUT_A_PART, _DID_NOTHING)
        elif build is revive.file and arguments[3] is None:
            self.flaws[id(item)] = Record(Status.WITHOUT_A_PART, _WAS_WRITING)
        has_span = build is revive.tensor or build is revive.array
        if self._inside is None or is_twin:
            self.parts[id(item)] = reduced
        elif has_span or id(item) in self.flaws:  # the rest of a large container is too many objects to remember
            self.parts[id(item)], self._inside[id(item)] = reduced, item

    def _choose(self, kind: Kind) -> Callable[[Any], Any]:
        self.meet_module(module_of(kind.cls))
        if kind.cls is Sealed:
            return lambda sealed: sealed.sealed_recipe
        if kind.form is Form.CLASS:
            return self._class
        if kind.form is Form.MODULE:
            return self._module
        if recipe := pure.recipe_for(kind):
            return lambda item: self._by_recipe(item, recipe)
        if reducer := reducers.reducer_for(kind) or self.dispatch_table.get(kind.cls):
            return reducer
        if kind.form is Form.PLAIN:
            return lambda item: self._plain(item, kind)
        if kind.lineage & {"torch.storage.UntypedStorage", "torch.storage.TypedStorage"}:
            return _storage
        return lambda item: item.__reduce_ex__(5)

    def _by_recipe(self, item: Any, recipe: pure.Recipe) -> Any:
        if self._inside is not None and _is_small_array(item) and id(item) not in self._walk.graph.span_numbers:
            # A replay buffer has too many of these for a span each, and the memo keeps every part of each recipe.
            return revive.small_array, (item.dtype, self._shapes.setdefault(item.shape, item.shape), item.tobytes())
        try:
            reduced = recipe(item, self)
        except NotImplementedError:
            return item.__reduce_ex__(5)
        return super().reducer_override(item) if reduced is NotImplemented else reduced

    def _plain(self, item: Any, kind: Kind) -> Any:
        attributes = kind.attributes.__get__(item) if kind.attributes else {}
        is_librarys = module_of(kind.cls) != MAIN and not is_users_module(module_of(kind.cls))
        # A library's object would wait for its thread for ever. So might the user's, which matters in a replay.
        if (is_librarys or self._for_replay) and reducers.has_running_thread(attributes):
            return Inert, (f"A `{kind.cls.__name__}` has a thread of its own, so calls to it did nothing.",)
        is_twin = id(item) in self._twin_ids and id(item) not in self._twins.originals
        twin = item if is_twin or not reducers.has_own_way(kind) else self._twins.shallow(item, kind)
        reduced = reducers.reduce_twin(twin, kind)
        if isinstance(reduced, str):  # a singleton's name
            return revive.attribute, (getattr(twin, "__module__", None) or module_of(kind.cls), reduced)
        return reduced

    def _class(self, cls: type) -> Any:
        self.meet_module(module_of(cls))
        reduced = super().reducer_override(cls)
        earlier = self._twins.class_attributes.get(cls)
        if (
            earlier is None
            or type(reduced) is not tuple
            or len(reduced) < 3
            or "enum.Enum" in self._kind_of(cls).lineage
        ):
            return reduced
        now, slots = reduced[2]
        attributes = {name: value for name, value in now.items() if name.startswith(("__", "_abc_"))}
        # cloudpickle leaves out what it will make again, such as the descriptors of slots.
        attributes |= {name: value for name, value in earlier.items() if name in now or name not in vars(cls)}
        return (*reduced[:2], (attributes, slots), *reduced[3:])

    def _module(self, module: types.ModuleType) -> Any:
        name = globals_of_module(module).get("__name__")
        if sys.modules.get(str(name)) is not module:
            raise CannotCopy("it was not imported by name")
        self.meet_module(str(name))
        return importlib.import_module, (name,)


def _is_small_array(item: Any) -> bool:
    is_array = type(item) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return is_array and item.nbytes < _SMALLEST_SPAN and item.base is None and item.dtype.kind in "biufc"


def _storage(storage: Any) -> Any:
    if getattr(storage, "_untyped_storage", storage).is_cuda:
        raise CannotCopy("it is raw GPU memory")
    return storage.__reduce_ex__(5)
