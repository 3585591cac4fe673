"""The datasets and loops that a pass has met. A dataset that is made anew from the same data is the same one."""

from __future__ import annotations

import collections
import sys
import zlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from ....own_errors import harmless
from ....program import Program, stack
from ....rules.sites import site_of
from ..census.datasets import Selection, identity_of
from ..loaders import Epoch, Feed, unwatched
from .culprits import Culprits
from .labels import AtHand, Labels, datasets_in, unread_splits, users_frames, variables_of
from .loops import Loop
from .splits import Split
from .supply import length_of

_MOST_NAMED, _MOST_KEPT = 50, 8


class _Known(NamedTuple):
    """A dataset that is kept alive, so that its identity stays its own."""

    dataset: Any
    split: Split
    labels: Labels


def place_of(epoch: Epoch) -> str:
    """The lines that go through a loader, as text that is the same in every pass."""
    return " ".join(f"{line.code.co_name}:{line.number}" for line in epoch.lines)


class Directory:
    """Finds the loop of each epoch."""

    def __init__(self, lists_all: bool, on_batch: Callable[[Loop], None], on_news: Callable[[], None]) -> None:
        self.loops: dict[Hashable, Loop] = {}
        self.splits: list[Split] = []
        self.program = Program.main()
        self._lists_all, self._on_batch, self._on_news = lists_all, on_batch, on_news
        self._known: dict[Hashable, _Known] = {}
        self._names: collections.Counter[str] = collections.Counter()
        self._variables: dict[str, Culprits] = {}
        self._made = 0
        self._had_at_hand: list[AtHand] = []
        """The locals as the newest dataset was met, since their function may have returned by the end."""

    @property
    def all_loops(self) -> list[Loop]:
        """A list of its own, since another thread may fetch batches."""
        return list(self.loops.values())

    def loop_of(self, epoch: Epoch) -> tuple[Loop, bool]:
        """The loop, and whether it is a new one."""
        with unwatched():
            identity = identity_of(epoch.dataset)
            rows = epoch.feed.chosen_rows() if epoch.feed else None
            known = self._known.pop(identity, None) or self._meet(epoch)
        self._known[identity] = known  # as the newest
        key = f"{known.split.name} at {place_of(epoch)}" + ("" if rows is None else f" {zlib.crc32(rows.tobytes())}")
        is_new = key not in self.loops
        if is_new:
            culprits = Culprits(known.split, known.labels, self.program, self._on_news)
            self.loops[key] = Loop(key, known.split, culprits, self._on_batch)
        return self.loops[key], is_new

    def of_variable(self, name: str, rows: int) -> Culprits:
        """For a tensor or an array from which the code slices its own batches."""
        if name not in self._variables:
            self.splits.append(split := Split(name, rows, self._lists_all))
            split.is_fed = True
            self._variables[name] = Culprits(split, None, self.program, self._on_news)
        return self._variables[name]

    def let_go(self, finish: Callable[[Loop], None]) -> list[Loop]:
        """Forgets the oldest datasets, which may be large, and gives their loops. `finish` gets each of those first."""
        gone: list[Loop] = []
        for identity, known in list(self._known.items())[:-_MOST_KEPT]:
            own = [loop for loop in self.all_loops if loop.split is known.split]
            if all(loop.supply.epoch.is_finished for loop in own) or len(self._known) > 2 * _MOST_KEPT:
                del self._known[identity]
                for loop in own:
                    finish(self.loops.pop(loop.key))
                known.split.was_read = all(loop.is_read for loop in own if loop.is_fed)
                if known.split.number > _MOST_NAMED and not known.split.bad:
                    self.splits.remove(known.split)
                gone += own
        return gone

    def unread(self) -> list[str]:
        """The names of the splits that the code has at hand, and has not gone through."""
        with unwatched(), harmless():
            at_hand = [*datasets_in(self.program.namespace), *self._local_datasets(), *self._had_at_hand]
            names = unread_splits(at_hand, [known.dataset for known in self._known.values()])
            # `drop_last` can leave no batch at all.
            empty = (one for one in self.all_loops if one.supply.epoch.is_finished and one.supply.epoch.length == 0)
            starved = {one.split.name: None for one in empty if one.split.samples and not one.split.is_fed}
            return [*(name for name in names if name not in self._names), *starved] if self._known else []
        return []

    def _local_datasets(self) -> list[AtHand]:
        frames = users_frames(stack(sys._getframe()), self.program)
        return [one for frame in frames[1:] for one in datasets_in(variables_of(frame))]

    def _meet(self, epoch: Epoch) -> _Known:
        frame = sys._getframe()
        self._made += 1
        self.program = site_of(frame, Program.main()).program
        if self._made <= _MOST_NAMED:
            with harmless():
                self._had_at_hand = self._local_datasets()
        feed = epoch.feed or Feed(epoch.dataset, default_collate)
        labels = Labels(
            feed, users_frames(stack(frame), self.program), self.program, looks_for_names=self._made <= _MOST_NAMED
        )
        if labels.dataset() in self._names:
            labels.add_arguments()
        name = labels.dataset()
        self._names[name] += 1
        if self._names[name] > 1:
            name += f" ({self._names[name]})"
        split = Split(name, length_of(epoch), self._lists_all, is_a_part=Selection.fits(epoch.dataset))
        split.number = self._made
        self.splits.append(split)
        return _Known(epoch.dataset, split, labels)
