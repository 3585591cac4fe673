"""Ways to change a library inside the worker."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = defaultdict(list)


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name`, if there is one, by a function that calls `wrapper(original, *arguments)`."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    setattr(owner, name, staticmethod(patched) if is_static else patched)


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """The worker imports no library that the user has not."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    _waiting[name].append(patch)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        patches = _waiting.pop(name, None)
        if not patches:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _waiting[name] = patches  # a spec is often asked for only to see whether a library is installed
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_patch(module: ModuleType) -> None:
            execute(module)
            for patch in patches:
                patch(module)

        spec.loader.exec_module = execute_then_patch  # type: ignore[method-assign]
        return spec
