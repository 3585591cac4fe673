"""What a pass has read of each dataset. It comes in updates, so an interrupt loses nothing."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..remarks import Remark
from ..report import BadSample, Coverage


@dataclass
class SplitReadout:
    """What has been read of one dataset."""

    dataset: str
    samples: int | None
    checked: int
    bad: int
    is_read: bool
    """Whether every loop over it has been read to its end."""
    is_a_part: bool
    """Whether it is a selection from a larger dataset."""
    remarks: list[Remark]
    rows: dict[str, dict[str, Any] | None]
    """Its bad samples, by their index. An update has only the new ones, and None withdraws one."""

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.dataset, self.samples, self.checked, self.bad)

    @property
    def bad_samples(self) -> list[BadSample]:
        samples = [BadSample(**row) for row in self.rows.values() if row]
        return sorted(samples, key=lambda one: (one.dataset, one.index if isinstance(one.index, int) else -1))


class Underway(NamedTuple):
    """The dataset that is being read."""

    dataset: str
    checked: int
    samples: int | None
    bad: int
    seconds: float


@dataclass
class Readout:
    """What one pass has read, and what another would need to read the rest."""

    splits: dict[str, SplitReadout] = field(default_factory=dict)
    failing: str | None = None
    """The dataset in which the finding's value was."""
    unread: list[str] = field(default_factory=list)
    """The datasets that the code has at hand, and did not go through."""
    underway: Underway | None = None
    skipped_batches: bool = False
    stopped_early: bool = False
    """Whether the code did not run to its end."""
    is_final: bool = False

    was_cut_off: bool = False
    """Whether the code could not go on past its fault."""
    detours: dict[str, list[list[int]]] = field(default_factory=dict)
    whole_loops: list[str] = field(default_factory=list)
    """`Job` explains these two."""

    @property
    def is_of_the_whole_run(self) -> bool:
        """Whether the code ran to its end, with the batches that its loaders gave."""
        return self.is_final and not (self.stopped_early or self.skipped_batches)

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "splits": {name: vars(split) for name, split in self.splits.items()}}

    def update(self, data: dict[str, Any]) -> None:
        earlier = self.splits
        vars(self).update(data, underway=data["underway"] and Underway(*data["underway"]))
        self.splits = {name: SplitReadout(**split) for name, split in data["splits"].items()}
        for name in earlier.keys() & self.splits.keys():
            earlier[name].rows.update(self.splits[name].rows)
            self.splits[name].rows = earlier[name].rows

    def after(self, earlier: Readout) -> Readout:
        """This and an earlier pass's as one, with the fuller reading of each dataset."""
        splits = dict(earlier.splits)
        for name, split in self.splits.items():
            splits[name] = max(split, splits.get(name, split), key=lambda one: (one.is_read, one.checked))
        unread = [name for name in self.unread if name in earlier.unread or not earlier.splits]
        return replace(
            self,
            splits=splits,
            failing=self.failing or earlier.failing,
            unread=unread if self.is_final else earlier.unread,
            stopped_early=self.stopped_early and not earlier.is_of_the_whole_run,
            skipped_batches=self.skipped_batches and not earlier.is_of_the_whole_run,
        )
