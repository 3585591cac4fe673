"""What stands in a loaded snapshot for an object that could not be copied."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn


class Unavailable(Exception):
    pass


def _refuse(reason: str) -> NoReturn:
    raise Unavailable(reason)


class Missing:
    """Any use of it is refused, so that it can never pass for the real thing."""

    on_use: ClassVar[Callable[[str], NoReturn]] = _refuse
    made: ClassVar[int] = 0

    def __init__(self, reason: str) -> None:
        Missing.made += 1
        self.__dict__["why_missing"] = reason

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._use()

    def _use(self, *_: Any, **__: Any) -> NoReturn:
        Missing.on_use(self.why_missing)

    __call__ = __iter__ = __next__ = __len__ = __bool__ = __contains__ = __enter__ = __exit__ = _use
    __getitem__ = __setitem__ = __setattr__ = __index__ = __float__ = __format__ = __array__ = _use
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _use
    __lt__ = __le__ = __gt__ = __ge__ = _use

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        found = (arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, Missing))
        next(found, Missing("a value in a list could not be copied"))._use()


class Inert:
    """Accepts every call and does nothing: a progress bar, a widget, a tracker's run."""

    on_use: ClassVar[Callable[[str], None]] = staticmethod(lambda caveat: None)
    made: ClassVar[int] = 0

    def __init__(self, caveat: str | None = None, attributes: dict[str, Any] | None = None) -> None:
        Inert.made += 1
        self.__dict__.update(attributes or {}, inert_caveat=caveat)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self()

    def __call__(self, *_: Any, **__: Any) -> Inert:
        if self.inert_caveat:
            Inert.on_use(self.inert_caveat)
        return self

    __enter__ = __getitem__ = __setitem__ = __call__

    def __exit__(self, *_: Any) -> None:
        return None

    def __iter__(self) -> NoReturn:
        Missing.on_use(self.inert_caveat or "an object that belongs to the notebook's page cannot be copied")
