"""Knows the failed cell again after the restart, although the user may have edited it. It keeps only hashes."""

from __future__ import annotations

import enum
import hashlib
import re
from collections.abc import Iterable

from ...archive.manifest import CellSigns

_COMMENT = re.compile(r"(^|\s)#.*")
_OURS = re.compile(r"%(cudadoctor|load_ext|config)|importcudadoctor$")


class Which(enum.Enum):
    """Which cell one is, of those that had run before the failure."""

    FAILED = enum.auto()
    ANOTHER = enum.auto()
    NEW = enum.auto()


def signs_of(source: str, its_id: str | None, history: Iterable[str], ids: Iterable[str]) -> CellSigns:
    """The signs of the failed cell. `history` and `ids` are those of all the cells that had run."""
    lines = _hashes(source)
    others = {_hashes(cell) for cell in history} - {lines, frozenset()}
    return {
        "id": its_id,
        "lines": sorted(lines),
        "other_ids": [one for one in ids if one != its_id],
        "others": sorted(map(sorted, others)),
    }


def which_is(source: str, its_id: str | None, signs: CellSigns) -> Which:
    lines = _hashes(source)
    if not lines:
        return Which.NEW
    if its_id and its_id == signs["id"]:
        return Which.FAILED
    if signs["id"] and its_id in signs["other_ids"]:
        return Which.ANOTHER
    failed = frozenset(signs["lines"])
    others = list(map(frozenset, signs["others"]))
    nearest = max(others, key=lambda other: _nearness(lines, other), default=frozenset())
    if _nearness(lines, failed) > _nearness(lines, nearest):
        return Which.FAILED if _has_most_of(lines, failed) else Which.NEW
    return Which.ANOTHER if _has_most_of(lines, nearest) else Which.NEW


def _hashes(source: str) -> frozenset[str]:
    """One for each line of code, whatever its spaces and its comment."""
    lines = ("".join(_COMMENT.sub("", line).split()) for line in source.splitlines())
    return frozenset(
        hashlib.sha256(line.encode(errors="replace")).hexdigest()[:8]
        for line in lines
        if line and not _OURS.match(line)
    )


def _nearness(one: frozenset[str], other: frozenset[str]) -> float:
    return len(one & other) / len(one | other)


def _has_most_of(lines: frozenset[str], cell: frozenset[str]) -> bool:
    return 2 * len(lines & cell) > len(cell)
