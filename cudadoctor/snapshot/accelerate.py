"""accelerate's state objects all share one dict for each class, which pickle would split up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    if kind.__module__ == "accelerate.state" and hasattr(kind, "_shared_state"):
        return lambda state: (shared, (kind,), dict(vars(state)), None, None, set_shared)
    return None


def shared(kind: Any) -> Any:
    state = object.__new__(kind)
    state.__dict__ = kind._shared_state
    return state


def set_shared(state: Any, attributes: dict[str, Any]) -> None:
    state.__dict__.update(attributes)
