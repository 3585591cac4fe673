"""The entries for what belongs to the running process: locks, threads, frames and connections."""

from __future__ import annotations

import threading
from typing import Any

from ..kinds import Form, Kind
from ..recipes import Reader, Recipe, tagged
from ..substitutes import CannotCopy, inert
from ..table import Entry
from .plain import own_recipe

_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock", threading.Condition: "Condition"}


class Lock(Entry):
    """A lock, which comes back as a new one."""

    types = tuple(_LOCKS)
    is_early = True

    def capture(self, lock: Any, kind: Kind, reader: Reader) -> Recipe:
        return Recipe(self.revive, (_LOCKS[kind.cls],))

    @staticmethod
    @tagged("lock")
    def revive(name: str) -> Any:
        return getattr(threading, name)()


class ThreadLocal(Entry):
    """Values for each thread, of which this thread's are kept."""

    types = (threading.local,)
    is_early = True

    def capture(self, local: Any, kind: Kind, reader: Reader) -> Recipe:
        return Recipe(threading.local, state=dict(vars(local)))


class Thread(Entry):
    """A thread, which comes back as an object that does nothing."""

    bases = (threading.Thread,)
    form = Form.BOUNDARY
    when_gone = inert()

    def capture(self, thread: Any, kind: Kind, reader: Reader) -> Recipe:
        return inert("A thread cannot be copied, so calls to it did nothing.")


class Machinery(Entry):
    """A part of the interpreter that leads to everything else in it."""

    bases = ("builtins.frame", "builtins.traceback", "logging.Handler")
    form = Form.BOUNDARY
    when_gone = inert()

    def capture(self, item: Any, kind: Kind, reader: Reader) -> Recipe:
        return own_recipe(item)


class Connection(Entry):
    """What leads to other processes, or to the network."""

    packages = ("zmq", "tornado", "asyncio", "jupyter_client", "multiprocessing", "concurrent")
    form = Form.BOUNDARY

    def capture(self, item: Any, kind: Kind, reader: Reader) -> Recipe:
        raise CannotCopy("it works only in this kernel")
