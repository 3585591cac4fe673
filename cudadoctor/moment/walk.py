"""Reads variables into a graph. It runs none of their code, writes to none of them, and never recurses.

Each variable has an allowance of work, so a slow one costs only itself. What is beyond it is kept by reference.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, GeneratorType
from typing import Any, NamedTuple

from ..libraries import MODEL, OPTIMIZER, TENSOR, class_field, module_of
from ..objects import pure, revive
from ..objects.buffers import Buffer, address_of, is_storage
from ..objects.kinds import ATOMS, LONG_TEXT, NUMBERS, TEXTS, Form, Kind, kind_of
from ..objects.substitutes import TooLarge, Verbatim
from ..program import MAIN, globals_of_module, is_users_module, variables_in
from . import natives
from .copies.budget import Rank, Thing
from .copies.mirror import key_of
from .graph import TOO_LARGE, Graph, Holds, Kept, Link, Node, Span
from .process import modules
from .reach import EVERYTHING, reach_of_code
from .roots import Root, own_name
from .survey import ATOMS_AN_OBJECT, BYTES_AN_OBJECT, FEW, survey

_WORK_OF_A_SURVEY, _WORK_OF_A_RECIPE, _MOST_WORK_FOR_GPU_DATA = 30, 3, 200_000
# How many steps below these an object is still a part of them, and so is read whatever the allowance.
_FREE_STEPS = {MODEL: 4, OPTIMIZER: 5}
_ALWAYS_READ = {TENSOR, "numpy.ndarray", "builtins.function", "builtins.cell"}
_BUILT_IN = frozenset({dict, list, tuple, set, collections.OrderedDict})


class Allowance(NamedTuple):
    """How many objects a walk may read, for each variable and in all."""

    each: int
    total: int

    def for_the_next(self, spent: float) -> float:
        """The allowance of the next variable.

        Once the total is spent, small variables are still read whole, and in the end only tiny ones.
        """
        return max(min(self.each, self.total - spent), self.each / (2.5 if spent < 1.5 * self.total else 50))


BEFORE_A_CELL = Allowance(each=2_000, total=3_000)
WHEN_WRITING = Allowance(each=20_000, total=150_000)


class _Place(NamedTuple):
    """Where an object was met."""

    holder: Any
    """The outermost model or optimizer around it, or else its variable."""
    role: Rank | None = None
    free_steps: int = 0
    """For how many more steps it is inside a model, an optimizer or a container of GPU tensors."""
    recipe_steps: int = 0
    """For how many it may be one of a recipe's own parts, which exist only now and so cannot be kept."""
    may_be_new: bool = True
    """Whether it may be younger than the graph's earlier nodes, and so have the id of an object that is gone."""


class _Type(NamedTuple):
    kind: Kind
    is_constant: bool
    is_always_read: bool
    """Even once the allowance is spent: a tensor must be copied, and code says what the cell reaches."""
    recipe: pure.Recipe | None
    free_steps: int
    empty: Node | None
    """The node for an empty instance, if that is all there is to say of one."""


class Walk:
    """Adds variables to a graph. It holds all that it has met, so that no other object can take their ids."""

    def __init__(
        self, graph: Graph, values: dict[str, Any], allowance: Allowance, keeps_gradients: bool = True
    ) -> None:
        self.graph, self.program, self.variable = graph, graph.program, ""
        self.met: list[Any] = []
        self.links: dict[int, Link] = {}
        """By the id of each object that it has met."""
        self.owners: dict[int, Buffer] = {}
        """Of the new spans, by number."""
        self.kept: list[Kept] = []
        self.dropped: set[str] = set()
        """Names that the functions which it met delete, or set to None."""
        self.saw_training = False
        self._values, self._allowance, self._spent, self._left = values, allowance, 0.0, 0.0
        self._names: collections.deque[str] = collections.deque()
        self._queue: collections.deque[tuple[Any, int, _Type, _Place]] = collections.deque()
        self._place, self._may_be_new = _Place(""), True
        self._types: dict[type, _Type] = {}
        self._roles: dict[int, Rank] = {}
        self._keeps_gradients = keeps_gradients
        self._earlier = graph.links
        self._outdated: set[Link] = set()  # earlier nodes that are read again if their objects are met
        self._same: set[int] = set()  # the ids of objects that are known to be those of their earlier nodes
        self._old: set[int] = set()  # the ids of objects in recipes that are older than the earlier nodes
        self._variable_ids = {id(values.get(name)) for name in graph.roots}
        if not graph.nodes:
            graph.links = self.links

    @property
    def most_items(self) -> float:
        return max(self._left * ATOMS_AN_OBJECT, FEW)

    def add(self, names: Iterable[str] = (), may_be_new: bool = True) -> None:
        """Reads these variables, and those that their code reaches.

        Unless `may_be_new`, nothing has touched them since the graph was begun, so an equal id means the same object.
        """
        self._may_be_new = may_be_new
        self._want(names)
        with undisturbed():
            while self._names:
                self._add_variable(self._names.popleft())

    def add_values(self, values: dict[str, Any]) -> None:
        """Roots that are not variables."""
        self._values = self._values | values
        self.add(values)

    def read_again(self, names: list[str], unless: set[Link]) -> None:
        """Reads these variables as they are now, but for the earlier nodes in `unless`.

        An object keeps its node, so whatever else refers to it still does.
        """
        graph = self.graph
        self._same = {id(self._values[name]) for name in names if graph.is_unchanged_root(name, self._values[name])}
        self._outdated = {(number,) for number in range(len(graph.nodes))} - unless
        graph.span_numbers = {key: at for key, at in graph.span_numbers.items() if graph.spans[at].device != "cpu"}
        graph.names -= set(names)
        self.add(names)
        self._same, self._outdated = set(), set()

    def meet_code(self, code: CodeType) -> None:
        reach = reach_of_code(code)
        self.graph.files.add(code.co_filename)
        self.dropped |= reach.dropped
        self._want(reach.names)

    def meet_module(self, name: str) -> None:
        if type(name) is str and name not in self.graph.modules:
            self.graph.modules.add(name)
            if is_users_module(name):
                self._names.append(Root.MODULE.named(name))

    def span_of(self, owner: Buffer, device: str = "cpu") -> int:
        graph = self.graph
        number = graph.span_numbers.get(id(owner))
        if number is None or (number not in self.owners and not graph.is_span_of(number, owner, self._may_be_new)):
            number = graph.span_numbers[id(owner)] = len(graph.spans)
            storage = key_of(owner) if is_storage(owner) else None
            graph.spans.append(Span(self.variable, device, *address_of(owner), storage))
            self.owners[number] = owner
        return number

    def _want(self, names: Iterable[str]) -> None:
        new = [name for name in names if name not in self.graph.names]
        if EVERYTHING in new:
            new += [name for name in list(self._values) if name not in self.graph.names]
        self.graph.names.update(new)
        self._names.extend(variables_in(self._values, dict.fromkeys(new)))

    def _add_variable(self, name: str) -> None:
        nodes, queue = self.graph.nodes, self._queue
        self.variable, self._place = name, _Place(name, may_be_new=self._may_be_new)
        self._left = given = self._allowance.for_the_next(self._spent)
        if Root.MODULE.has(name):
            value: Any = modules.values_on(own_name(name))
            for module in modules.imported_by(own_name(name)):
                self.meet_module(module)
            self._earlier.pop(id(value), None)  # this dict is new
        else:
            value = self._values.get(name)
        [self.graph.roots[name]] = self._link_all([value])
        while queue:
            item, number, found, self._place = queue.popleft()
            try:
                nodes[number] = self._read(item, found)
            except TooLarge:
                nodes[number] = self._keep(item, found.kind, TOO_LARGE, size=0)
            except Exception:  # a thread has changed it, or its recipe does not apply
                nodes[number] = self._native(item, found.kind)
        self._spent += given - self._left

    def _link_all(self, items: list[Any]) -> list[Any]:
        """Replaces each item that is not a constant by its link. Nearly all of a walk's time is spent here."""
        links, met, nodes, place, earlier = self.links, self.met, self.graph.nodes, self._place, self._earlier
        for at, item in enumerate(items):
            cls = type(item)
            if cls in ATOMS and (cls in NUMBERS or len(item) < LONG_TEXT):
                continue
            identity = id(item)
            link = links.get(identity)
            if link is None:
                found = self._types.get(cls) or self._new_type(cls)
                if found.is_constant or item is self.program.namespace:
                    continue
                here = place._replace(may_be_new=False) if earlier and identity in self._old else place
                link = self._earlier_link(item, here) if earlier and identity in earlier else None
                if link is None:
                    link = (len(nodes),)
                    nodes.append(found.empty)  # type: ignore[arg-type]
                    if found.empty is None or item:
                        self._queue.append((item, link[0], found, here))
                        self._left -= 0 if place.free_steps else 1
                elif link in self._outdated:
                    self._queue.append((item, link[0], found, here))
                links[identity] = link
                met.append(item)
            items[at] = link
        return items

    def _earlier_link(self, item: Any, place: _Place) -> Link | None:
        link = self._earlier[id(item)]
        node = self.graph.nodes[link[0]]
        is_trusted = not (place.may_be_new or node.original) and node.kind.cls is type(item)
        return link if is_trusted or id(item) in self._same else self.graph.proven_link(item)

    def _new_type(self, cls: type) -> _Type:
        kind = kind_of(cls)
        is_constant = (kind.form is Form.CONSTANT and cls not in TEXTS) or cls is Verbatim
        steps = max((steps for name, steps in _FREE_STEPS.items() if name in kind.lineage), default=0)
        empty = Node(Holds.PLAIN, kind, ()) if cls in _BUILT_IN else None
        recipe = pure.recipe_for(kind)
        is_always_read = bool(kind.lineage & _ALWAYS_READ) or (kind.form is not Form.PLAIN and recipe is None)
        found = self._types[cls] = _Type(kind, is_constant, is_always_read, recipe, steps, empty)
        self._meet_class(cls)
        return found

    def _meet_class(self, cls: type) -> None:
        if module_of(cls) == MAIN:
            self._link_all([cls])  # its methods reach variables
        else:
            self.meet_module(module_of(cls))

    def _read(self, item: Any, found: _Type) -> Node:
        kind, (holder, role, steps, recipe_steps, may_be_new) = found.kind, self._place
        if found.free_steps:
            holder, steps = id(item) if holder == self.variable else holder, found.free_steps
            role = self._enter(item, kind) or role
        if steps or recipe_steps:
            self._place = _Place(holder, role, max(steps - 1, 0), max(recipe_steps - 1, 0), may_be_new)
        if self._left <= 0 and not (steps or found.is_always_read or (recipe_steps and (found.empty or found.recipe))):
            return self._keep(item, kind, TOO_LARGE, size=None)
        if found.recipe:
            return self._recipe(item, kind, found.recipe)
        if kind.form is Form.PLAIN:
            return self._plain(item, kind)
        if kind.form is Form.CONSTANT:  # a long text
            self._left -= len(item) / BYTES_AN_OBJECT / 8
            return self._keep(item, kind, None, len(item))
        if kind.form is Form.CLASS:
            return self._class(item, kind)
        if kind.form is Form.MODULE:
            self.meet_module(globals_of_module(item).get("__name__", ""))
            return Node(Holds.CONSTANT, kind, item)
        return self._native(item, kind)

    def _enter(self, item: Any, kind: Kind) -> Rank | None:
        """Enters a model or an optimizer, and returns the role that it gives to the tensors in it."""
        if OPTIMIZER in kind.lineage:
            self.saw_training = True
            return Rank.OPTIMIZER
        buffers: Any = kind.attributes.__get__(item).get("_buffers") if kind.attributes else None
        if type(buffers) in _BUILT_IN and buffers:
            self._roles.update(dict.fromkeys(map(id, buffers.values()), Rank.TRAINABLE))
        return None

    def _keep(self, item: Any, kind: Kind, doubt: str | None, size: int | None) -> Node:
        """A node that only refers to the object.

        `size` is None for what may lead to GPU memory, and so must not be held.
        """
        self.kept.append(kept := Kept.of(item, kind, self.variable, doubt, size))
        return Node(Holds.KEPT, kind, kept)

    def _plain(self, item: Any, kind: Kind) -> Node:
        contents: Any = ()
        if kind.is_container and kind.base.__len__(item) <= FEW:
            contents = self._link_all(kind.items_of(item))
            self._left -= 0 if self._place.free_steps else len(contents) / ATOMS_AN_OBJECT
        elif kind.is_container and type(contents := self._long_container(item, kind)) is Node:
            return contents
        if kind.attributes is None and kind.cls in _BUILT_IN:
            return Node(Holds.PLAIN, kind, contents)
        attributes = kind.attributes and kind.attributes.__get__(item)
        if id(attributes) not in self._variable_ids:
            self._earlier.pop(id(attributes), None)  # Python makes a `__dict__` on first use, so it may be new
        original = weakref.ref(item) if kind.takes_weak_references else None
        return Node(Holds.PLAIN, kind, contents, self._link_all([attributes, *kind.fields_of(item)]), original)

    def _long_container(self, item: Any, kind: Kind) -> list[Any] | Node:
        work, size, has_gpu_data, classes = survey(item, kind, self.program)
        for cls in classes - self._types.keys():
            self._new_type(cls)
        self._left -= _WORK_OF_A_SURVEY if classes and not has_gpu_data else 0
        if has_gpu_data and work <= _MOST_WORK_FOR_GPU_DATA:
            self._place = self._place._replace(free_steps=max(self._place.free_steps, 3))
            return self._link_all(kind.items_of(item))
        if work > max(self._left, FEW / 8):
            return self._keep(item, kind, TOO_LARGE, None if has_gpu_data else size)
        self._place = self._place._replace(free_steps=0)
        items = kind.items_of(item)
        middle = len(items) // 2  # a dict's keys and its values are each mostly of one type
        return self._link_many(items[:middle]) + self._link_many(items[middle:])

    def _link_many(self, items: list[Any]) -> list[Any]:
        types = set(map(type, items))
        self._left -= len(items) / ATOMS_AN_OBJECT
        if types <= NUMBERS:
            return items
        if types <= TEXTS and max(lengths := list(map(len, items))) < LONG_TEXT:
            self._left -= sum(lengths) / BYTES_AN_OBJECT
            return items
        self._left -= 2 * len(items) / ATOMS_AN_OBJECT
        return self._link_all(items)

    def _recipe(self, item: Any, kind: Kind, recipe: pure.Recipe) -> Node:
        if self._earlier and not self._place.may_be_new:
            self._distrust_parts(item)
        self._left -= 0 if self._place.free_steps else _WORK_OF_A_RECIPE
        parts = recipe(item, self)
        if type(parts) is not tuple:
            return Node(Holds.CONSTANT, kind, item)
        if parts[0] is revive.array:
            return Node(Holds.SPAN, kind, parts)
        if parts[0] is revive.tensor:
            return self._tensor(item, kind, parts)
        if any(one is not None for one in parts[3:5]):  # iterators, which can be read only once
            raise NotImplementedError
        self._begin_parts()
        original = weakref.ref(item) if kind.takes_weak_references else None
        return Node(Holds.RECIPE, kind, self._link_all(list(parts)), original=original)

    def _begin_parts(self) -> None:
        self._place = self._place._replace(recipe_steps=3)

    def _distrust_parts(self, item: Any) -> None:
        """Notes which parts of a recipe are not new.

        A recipe is made of new objects, but for those that its object was holding already.
        """
        held = gc.get_referents(item)
        attributes = gc.get_referents(*(one for one in held if type(one) is dict and len(one) <= FEW))
        self._old.update(map(id, (*held, *attributes)))
        self._place = self._place._replace(may_be_new=True)

    def _tensor(self, item: Any, kind: Kind, parts: tuple[Any, ...]) -> Node:
        number = parts[1][0]
        span = self.graph.spans[number]
        if span.device != "cpu" and number in self.owners:
            rank, version = self._tensors.standing_of(item, parts[1], self._roles.get(id(item), self._place.role))
            span.thing, span.version = Thing(rank, self._place.holder).or_else(span.thing), max(span.version, version)
        state = parts[2] if len(parts) > 2 else None
        if state is None:
            return Node(Holds.SPAN, kind, parts)
        if not self._keeps_gradients:
            state["grad"] = None
        if state["grad"] is not None:
            self.saw_training = True
            self._roles[id(state["grad"])] = Rank.GRADIENTS
        elif not state["hooks"] and NUMBERS.issuperset(map(type, state["attributes"].values())):
            return Node(Holds.SPAN, kind, parts)  # a flag, such as transformers puts on every weight
        self._begin_parts()
        return Node(Holds.SPAN, kind, (*parts[:2], None, *parts[3:]), self._link_all([state]))

    @functools.cached_property
    def _tensors(self) -> Any:
        from ..objects import tensors

        return tensors

    def _class(self, cls: type, kind: Kind) -> Node:
        if module_of(cls) != MAIN:
            self.meet_module(module_of(cls))
            return Node(Holds.CONSTANT, kind, cls)
        self._begin_parts()
        members = dict(class_field(cls, "__dict__"))
        methods = [one for one in members.values() if type(one) is FunctionType]
        self._link_all([*class_field(cls, "__bases__"), *methods])
        own = {name: value for name, value in members.items() if not name.startswith(("__", "_abc_"))}
        return Node(Holds.CLASS, kind, cls, self._link_all([*own, *own.values()]))

    def _native(self, item: Any, kind: Kind) -> Node:
        """The node of an object that is read only after the failure. What it refers to is copied now."""
        if kind.cls is GeneratorType and item.gi_frame and item.gi_frame.f_globals is self.program.namespace:
            self.meet_code(item.gi_code)
        if self._left > 0:
            self._link_all(natives.inside(item, kind))
        self.kept.append(kept := natives.kept(item, kind, self.variable))
        return Node(Holds.KEPT, kind, kept)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """A context for reading the user's objects.

    No torch mode or subclass sees what happens within. The collector, which so many nodes would set off, waits.
    """
    torch, was_collecting = sys.modules.get("torch"), gc.isenabled()
    gc.disable()
    try:
        with torch._C.DisableTorchFunction() if torch else contextlib.nullcontext():
            yield
    finally:
        if was_collecting:
            gc.enable()
