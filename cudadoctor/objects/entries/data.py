"""The entries for Python's own data that is not plain: buffers, iterators, random generators and weak references."""

from __future__ import annotations

import io
import weakref
from typing import Any

from ..kinds import Kind
from ..recipes import Reader, Recipe, tagged
from ..substitutes import TooLarge
from ..table import Entry
from .plain import Pure

_ITERATORS: Any = (*map(iter, ([], (), "", "é", b"", range(0))), reversed([0]), enumerate(""), zip())


class FrozenSet(Entry):
    """A frozen set, whose items may still change."""

    types = (frozenset,)
    is_early = True

    def capture(self, items: frozenset[Any], kind: Kind, reader: Reader) -> Recipe:
        if len(items) > reader.most_items:
            raise TooLarge
        return Recipe(frozenset, (list(items),))


class MemoryBuffer(Pure):
    """Bytes or text in memory that can be written to."""

    types = (bytearray, io.BytesIO, io.StringIO, "array.array")

    def capture(self, buffer: Any, kind: Kind, reader: Reader) -> Recipe | None:
        if buffer.__sizeof__() > 8 * reader.most_items:
            raise TooLarge
        return super().capture(buffer, kind, reader)


class Iterator(Pure):
    """An iterator over a sequence, at its position."""

    types = tuple(map(type, _ITERATORS))


class RandomGenerator(Pure):
    """A random generator of Python's or NumPy's."""

    types = ("random.Random",)
    packages = ("numpy.random",)


class WeakReference(Entry):
    """A weak reference to an object or to a method."""

    types = (weakref.ref, weakref.WeakMethod)
    is_early = True

    def capture(self, reference: Any, kind: Kind, reader: Reader) -> Recipe:
        target = reference()
        return Recipe(self.revive_dead) if target is None else Recipe(kind.cls, (target,))

    @staticmethod
    @tagged("dead_reference")
    def revive_dead() -> Any:
        return lambda: None


class WeakProxy(Entry):
    """A weak reference that passes for its object."""

    types = (weakref.ProxyType, weakref.CallableProxyType)
    is_early = True

    def capture(self, proxy: Any, kind: Kind, reader: Reader) -> Recipe:
        return Recipe(weakref.proxy, (proxy.__repr__.__self__,))


class WeakContainer(Entry):
    """A set or a dict of weak references."""

    types = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
    is_early = True

    def capture(self, container: Any, kind: Kind, reader: Reader) -> Recipe:
        if len(container) > reader.most_items:
            raise TooLarge
        items = list(container if kind.cls is weakref.WeakSet else container.items())
        return Recipe(kind.cls, state=items, fill=self.fill)

    @staticmethod
    @tagged("set_items")
    def fill(container: Any, items: list[Any]) -> None:
        container.update(items)
