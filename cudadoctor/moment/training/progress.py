"""The newest checkpoint inside the cell that is running."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ...program import stack
from .. import hostdata
from ..checkpoint import Checkpoint, Checkpoints, sightings_of
from ..copies.blocks import Lack
from ..copies.budget import Limits, Rank
from ..copies.mirror import Key, Mirror
from ..graph import Graph
from ..process import settings
from ..reach import Reach
from ..walk import BEFORE_A_CELL, Walk, undisturbed
from .finite import Finiteness
from .frames import free_name, local_models
from .pace import Pace
from .steps import keys_of, parameters_of

_MOST_HOST_DATA = 32 << 20  # host results are read at the failure, so this is for the small parts of a model


class Step(NamedTuple):
    """A checkpoint that was taken after an optimizer step."""

    checkpoint: Checkpoint
    number: int
    """How many steps that optimizer's weights had had."""
    trained: frozenset[Key]
    """Their storages."""


class InsideCell:
    """The checkpoints inside one cell. A draft has a mirror of its own, so one that fails changes nothing."""

    def __init__(self, checkpoints: Checkpoints, reach: Reach, pace: Pace, on_commit: Callable[[Step], None]) -> None:
        self.pace = pace
        self.newest: Step | None = None
        self.has_diverged = False
        """Whether the last draft was refused for its NaN weights."""
        self.why_unprotected: Lack | None = None
        """Why the last draft had no copy of the weights."""
        self._checkpoints, self._program, self._reach = checkpoints, checkpoints.program, reach
        self._mirror, self._on_commit = checkpoints.mirror, on_commit
        self._finiteness = Finiteness()
        self._steps_before, self._thread = checkpoints.steps.taken, (os.getpid(), threading.get_ident())

    @property
    def has_trained(self) -> bool:
        return self._checkpoints.steps.taken > self._steps_before

    @property
    def is_due(self) -> bool:
        """Whether to attempt a checkpoint now. From another thread, the cell might be halfway through a change."""
        return time.monotonic() >= self.pace.due and self._thread == (os.getpid(), threading.get_ident())

    def attempt(self, optimizer: Any, limits: Limits, is_healthy: Callable[[], bool]) -> None:
        """Takes a checkpoint, if that is affordable and worth having. It may raise if the context dies meanwhile."""
        with self.pace.attempt(), undisturbed():
            walk, mirror = self._walk(optimizer), self._mirror.fork()
            sightings, trained = sightings_of(walk), frozenset(keys_of(parameters_of(optimizer)))
            mirror.drop(key for key, copy in self._mirror.copies.items() if copy.thing.rank is Rank.GRADIENTS)
            if not self.pace.can_afford(lambda: mirror.estimate(sightings, limits)):
                return
            weights = [weight for one in self._checkpoints.steps.recent_optimizers() for weight in parameters_of(one)]
            self.has_diverged = self._finiteness.has_diverged(weights, walk.met)
            if self.has_diverged:
                return
            on_host = sum(span.size for span in walk.graph.spans if span.device == "cpu")
            mirror.refresh(sightings, limits._replace(reserved=on_host))
            self.why_unprotected = _why_no_copy(mirror, trained)
            if self.why_unprotected or not is_healthy():
                return
            hostdata.secure(walk, self._reach, min(_MOST_HOST_DATA, limits.memory))
            state, verified = settings.read(device_alive=True), frozenset(one.key for one in sightings)
            checkpoint = self._checkpoints.commit(walk.graph, mirror.copies, state, verified=verified)
            self.newest = Step(checkpoint, max(checkpoint.steps.get(key, 0) for key in trained), trained)
            self._mirror = mirror
            self._on_commit(self.newest)

    def _walk(self, optimizer: Any) -> Walk:
        found = local_models(stack(sys._getframe()), self._program)
        found[free_name("optimizer", found)] = optimizer
        # The gradients have been used, and a loop that clears them after its step must not meet them again.
        walk = Walk(Graph(self._program), self._program.namespace, BEFORE_A_CELL, keeps_gradients=False)
        walk.add(sorted(self._reach.names))
        walk.add_values(found)
        return walk


def _why_no_copy(mirror: Mirror, weights: frozenset[Key]) -> Lack | None:
    copies = (mirror.copies[key] for key in weights & mirror.copies.keys())
    return next(
        (copy.block.missing for copy in copies if copy.block.missing and copy.thing.rank is Rank.TRAINABLE), None
    )
