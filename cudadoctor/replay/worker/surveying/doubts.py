"""What a loop could not settle because the code had left it. Another pass can."""

from __future__ import annotations

from collections.abc import Hashable

from ..loaders import Drawn, tensors_of
from .learning import Rejection

_MOST_DETOURS = 64


class Doubts:
    """The batches that need a real step, and which of them would teach the most."""

    def __init__(self) -> None:
        self.count = 0
        self.needs_every_batch = False
        """Whether the code has turned out to use the batches that it was not given."""
        self._first_rejected: dict[Hashable, list[int]] = {}
        self._largest: dict[Hashable, tuple[int, list[int]]] = {}
        self._others: list[list[int]] = []

    def add(self, drawn: Drawn, rejections: list[Rejection] | None) -> None:
        self.count += 1
        if not drawn.indices:
            return
        for one in rejections or ():
            self._first_rejected.setdefault(one.route, drawn.indices)
        for path, field in tensors_of(drawn.data).items() if rejections is None else ():
            if field.numel() > self._largest.get(path, (-1,))[0]:
                self._largest[path] = field.numel(), drawn.indices
        if len(self._others) < _MOST_DETOURS:
            self._others.append(drawn.indices)

    @property
    def detours(self) -> list[list[int]]:
        """The indices of the batches that the code should get first."""
        batches = [*self._first_rejected.values(), *(indices for _, indices in self._largest.values()), *self._others]
        return list(map(list, dict.fromkeys(map(tuple, batches))))[:_MOST_DETOURS]
