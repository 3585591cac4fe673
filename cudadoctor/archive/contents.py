"""What a save holds, in brief. The card, the list of saves and the restore all say it from here."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from ..moment.roots import Root
from .file import Archive, most_steps


class Best(str, enum.Enum):
    """The command that keeps the most. The values are part of the saved format."""

    RESTORE = "restore"
    RESTORE_LATEST = "restore --latest"
    EXPORT = "export"


class Contents(NamedTuple):
    """The brief facts about one save."""

    variables: int
    """That come back, from the moment that the best command takes."""
    steps: int
    """Of the weights that have had the most, at either moment."""
    cell: str | None
    """A sentence on the cell that failed, or on why it was saved."""
    best: Best
    has_latest: bool
    step: int | None
    """Of the checkpoint inside that cell, if there is one."""
    seconds_lost: float
    """From that checkpoint to the failure."""
    has_diverged: bool
    """Whether the weights went NaN after it."""
    created: list[str]
    """The results that only `--latest` has."""


def contents_of(archive: Archive) -> Contents:
    """Saves from before checkpoints inside a cell lack these keys."""
    latest: dict[str, Any] = archive.manifest.get("latest", {})
    best = Best(latest.get("best", Best.RESTORE))
    records = (archive if best is Best.RESTORE else archive.at_latest()).records
    return Contents(
        variables=sum(record.comes_back for name, record in records.items() if Root.VARIABLE.has(name)),
        steps=max(most_steps(archive.manifest), most_steps(latest)),
        cell=archive.manifest.get("cell"),
        best=best,
        has_latest=bool(latest),
        step=latest.get("step"),
        seconds_lost=latest.get("seconds_lost", 0),
        has_diverged=latest.get("has_diverged", False),
        created=latest.get("created", []),
    )
