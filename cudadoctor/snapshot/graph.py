"""Walks the objects that variables refer to, without running any of their code."""

from __future__ import annotations

import functools
import gc
import itertools
import math
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from ..rules.sites import is_library
from .reach import Reach, globals_of

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
CONTAINERS = frozenset({list, tuple, dict, set})
LARGE = 10_000
"""A container with more items than this is not read through before every cell."""

# These lead to the whole kernel, to other processes or to the network.
FRONT_END = frozenset({"IPython", "ipykernel", "ipywidgets", "comm", "google.colab", "cudadoctor.notebook"})
TRACKERS = frozenset({"wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "trackio", "swanlab"})
CONNECTIONS = frozenset({"zmq", "tornado", "asyncio", "jupyter_client", "multiprocessing", "concurrent"})


def belongs_to(kind: type, packages: Collection[str]) -> bool:
    parts = str(kind.__module__).split(".")
    return parts[0] in packages or ".".join(parts[:2]) in packages


@functools.lru_cache(maxsize=4096)
def is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return isinstance(file, str) and name != "__main__" and not is_library(file)


def data_globals(module: ModuleType) -> dict[str, Any]:
    code = (ModuleType, FunctionType, BuiltinFunctionType, type)
    return {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("__")
        and not issubclass(type(value), code)
        and type(value).__module__ not in ("typing", "__future__", "functools")
    }


def sample(container: Any) -> list[Any]:
    """A few items from a large container, which stand for the rest."""
    if type(container) in (list, tuple):
        return [*container[:: len(container) // 8], container[-1]]
    return list(itertools.islice(container.values() if type(container) is dict else container, 8))


def holds_device_tensors(container: Any) -> bool:
    items = itertools.islice(walk(sample(container), whole=lambda _: False), 2_000)
    return any(issubclass(type(item), Tensor) and item.is_cuda for item in items)


def walk(
    roots: Iterable[Any],
    follow_globals: bool = False,
    stop: Callable[[Any], bool] = lambda _: False,
    whole: Callable[[Any], bool] = holds_device_tensors,
    deadline: float = math.inf,
) -> Iterator[Any]:
    """Each object once, breadth first. `whole` says whether to enter a large container."""
    namespace = sys.modules["__main__"].__dict__
    seen, level = {id(namespace)}, list(roots)
    while level:
        ordinary, further = [], []
        for item in level:
            kind: Any = type(item)
            if kind in ATOMS or id(item) in seen:
                continue
            seen.add(id(item))
            if not len(seen) % 4096 and time.monotonic() > deadline:
                return
            yield item
            if stop(item):
                continue
            if kind in CONTAINERS:
                if len(item) <= LARGE or whole(item):
                    ordinary.append(item)
            elif (special := _special(kind)) is None:
                ordinary.append(item)
            else:
                further += special(item, namespace if follow_globals else None)
        level = gc.get_referents(*ordinary) + further


_Members = Callable[[Any, dict[str, Any] | None], list[Any]]


@functools.lru_cache(maxsize=4096)
def _special(kind: type) -> _Members | None:
    if issubclass(kind, Tensor):
        return lambda tensor, _: [tensor.grad if tensor.is_leaf else None, *vars(tensor).values()]
    if kind is FunctionType:
        return _function_members
    if issubclass(kind, type):
        return lambda cls, _: [*vars(cls).values(), *cls.__bases__] if cls.__module__ == "__main__" else []
    if issubclass(kind, ModuleType):
        return lambda module, ns: _module_members(vars(module).get("__name__"), ns)
    if kind in (FrameType, CodeType) or belongs_to(kind, FRONT_END | TRACKERS | CONNECTIONS | {"logging"}):
        return lambda *_: []
    return None


def _function_members(function: FunctionType, namespace: dict[str, Any] | None) -> list[Any]:
    members = [function.__closure__, function.__defaults__, function.__kwdefaults__, function.__dict__]
    if namespace is not None and function.__globals__ is namespace:
        members += [namespace[name] for name in Reach(globals_of(function.__code__)).among(namespace)]
    return members + _module_members(function.__module__, namespace)


def _module_members(name: str | None, namespace: dict[str, Any] | None) -> list[Any]:
    followed = namespace is not None and isinstance(name, str) and is_users_module(name) and name in sys.modules
    return list(data_globals(sys.modules[str(name)]).values()) if followed else []
