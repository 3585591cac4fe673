"""Which real file shows at each path. Deleting, renaming and linking change this map, and copy nothing."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from os.path import normcase
from pathlib import PurePath


@dataclass
class _Node:
    name: str
    real: str | None
    """The real file or folder that shows here, or None if that has been deleted."""
    children: dict[str, _Node] = field(default_factory=dict)
    """By `normcase` of their names. A path with no node of its own follows its folder."""

    def real_below(self, *names: str) -> str | None:
        return None if self.real is None else os.path.join(self.real, *names)


class Lower:
    """The real files as the cell has rearranged them. Every path is absolute, with no link among its folders."""

    def __init__(self) -> None:
        self._root = _Node("", "")

    def real(self, path: str) -> str | None:
        node, rest = self._nearest(path)
        return node.real_below(*rest)

    def changed_names(self, folder: str) -> list[str]:
        """The names in this folder at or below which something was rearranged."""
        node, rest = self._nearest(folder)
        return [] if rest else [child.name for child in node.children.values()]

    def delete(self, path: str) -> None:
        if self.real(path) is not None or self.changed_names(path):
            self._put(path, _Node("", None))

    def link(self, source: str, target: str) -> None:
        """Shows at `target` all that shows at `source`."""
        self._put(target, self._node(source))

    def _put(self, path: str, like: _Node) -> None:
        folder, name = os.path.split(path)
        self._node(folder).children[normcase(name)] = _Node(name, like.real, dict(like.children))

    def _nearest(self, path: str) -> tuple[_Node, tuple[str, ...]]:
        """The last node on the way to a path, and the names that follow it."""
        node = self._root
        names = PurePath(path).parts
        for at, name in enumerate(names):
            if normcase(name) not in node.children:
                return node, names[at:]
            node = node.children[normcase(name)]
        return node, ()

    def _node(self, path: str) -> _Node:
        node, rest = self._nearest(path)
        for name in rest:
            node = node.children.setdefault(normcase(name), _Node(name, node.real_below(name)))
        return node
