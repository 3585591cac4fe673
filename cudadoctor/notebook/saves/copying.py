"""The checkpoints of the cell that is running, and the little that is ever said about copying."""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...device.gpus import may_have_gpu
from ...moment import (
    ALL,
    Checkpoint,
    Checkpoints,
    Frozen,
    InsideCell,
    Key,
    Lack,
    Pace,
    Reach,
    State,
    Weights,
    settings,
)
from ...program import Program
from ...render import markup
from ...saves import Owner, Save, Saved, Store, Survivors, save_the_present, the_present, weights_of
from ..config import CudaDoctor
from ..outlets import Outlet

_QUIET_SECONDS = 1
_REMEDIES = {
    Lack.NO_DISK: " To protect them, free some disk space.",
    Lack.NO_ROOM: " To protect them, raise `%config CudaDoctor.snapshot_memory_mb`.",
    Lack.NO_TIME: " To protect them, raise `%config CudaDoctor.snapshot_seconds`.",
}


class Copying:
    """Takes the checkpoints around each cell, and freezes them at a failure."""

    def __init__(self, program: Program, config: CudaDoctor, owner: Callable[[], Owner], can_update: bool) -> None:
        self._checkpoints = Checkpoints(program, self._on_progress)
        self.steps = self._checkpoints.steps
        self.progress: InsideCell | None = None
        self._survivors = Survivors(self._checkpoints, owner)
        self._config = config
        self._can_update = can_update
        self._checkpoint: Checkpoint | None = None
        self._reach: Reach | None = None
        self._line: Outlet | None = None
        self._started: float | None = None
        self._has_warned = False
        config.observe(lambda change: None if change.new else self.forget(), "snapshots")
        config.observe(self._change_pace, "checkpoint_seconds")

    @property
    def is_unsettled(self) -> bool:
        """Whether the GPU may have failed since it was last seen to be healthy."""
        return self._checkpoint is not None or (self._config.snapshots and self._checkpoints.is_behind)

    @property
    def copied_bytes(self) -> int:
        return self._checkpoints.mirror.size

    def left_out(self) -> Counter[Lack]:
        """How many tensors have no copy, for each reason."""
        return self._checkpoints.mirror.left_out()

    def most_steps(self) -> int:
        """The optimizer steps of the living weights that have had the most."""
        return max((count for key, count in self.steps.totals().items() if key() is not None), default=0)

    def note_unseen_code(self) -> None:
        self._checkpoints.note_unseen_code()

    def note_graph_replay(self) -> None:
        self._checkpoints.note_graph_replay()

    def before_cell(self, reach: Reach) -> None:
        self._checkpoint = self._reach = self.progress = None
        if self._config.snapshots:
            with self._showing_progress():
                self._checkpoint = self._checkpoints.before_cell(reach, self._config.snapshot_limits())
        self._follow(reach)

    def inside_cell(self, optimizer: Any, is_healthy: Callable[[], bool], *, is_mid_step: bool) -> None:
        if (progress := self.progress) and progress.is_in_its_thread:
            progress.attempt(optimizer, self._config.snapshot_limits(patient=True), is_healthy, is_mid_step=is_mid_step)
            self._warn_once(progress.why_unprotected)

    def take_checkpoint_now(self, optimizer: Any, is_healthy: Callable[[], bool]) -> None:
        if (progress := self.progress) and progress.is_in_its_thread and self._config.checkpoint_seconds is not None:
            progress.take_now(optimizer, self._config.snapshot_limits(patient=True), is_healthy)

    def note_changed(self, weights: Iterable[Key]) -> None:
        """Notes weights as the running cell's work, although no optimizer has stepped them."""
        if self.progress:
            self.progress.roster.note_changed(weights)

    def give_up_on_this_cell(self) -> None:
        if self.progress:
            self.progress.pace = Pace(math.inf)

    def for_replay(self, reach: Reach) -> State:
        """The variables that some code can reach, as they are now on a healthy context."""
        return State(self._checkpoints.now(reach, self._config.snapshot_limits(patient=True)), is_for_replay=True)

    def after_replay(self) -> None:
        if not self._config.snapshots:
            self._checkpoints.forget()

    def save_the_present(self, store: Store, replacing: Save | None = None) -> Saved:
        saved = save_the_present(self._checkpoints, store, replacing)
        self.note_saved(saved)
        return saved

    def present_weights(self) -> list[Weights]:
        return weights_of(the_present(self._checkpoints))

    def torch_was_imported(self) -> None:
        """Notes torch's random state, which starts in the middle of the cell that imports it."""
        if self._checkpoint:
            self._checkpoint.settings.update(settings.read(device_alive=False) | self._checkpoint.settings)

    def catch_up_after_cell(self) -> None:
        """Has everything copied after this cell, since earlier cells may have left tensors on the GPU."""
        self._follow(ALL)

    def adopt_restored_variables(self) -> None:
        """Makes the restored variables the state before this cell, in case it goes on and fails."""
        if may_have_gpu():
            self.before_cell((self._reach or ALL)._replace(names=ALL.names))
            self._survivors.take_as_safe()

    def note_saved(self, saved: Saved) -> None:
        if saved.file and not saved.why_no_latest:
            self._survivors.withdraw()

    def after_healthy_cell(self) -> None:
        reach, self._checkpoint, self._reach, self.progress = self._reach, None, None, None
        if reach and self._config.snapshots:
            with self._showing_progress():
                self._checkpoints.after_cell(reach, self._config.snapshot_limits())
                self._survivors.after_cell()
            self._warn_once(self._checkpoints.unprotected_weights())

    def freeze(self) -> Frozen:
        """The state from before the failed cell. Call it once the context is dead."""
        progress, self.progress = self.progress, None
        return Frozen(self._checkpoint or self._checkpoints.too_late(), self._checkpoint is None, progress)

    def forget(self) -> None:
        self._checkpoint = self.progress = None
        self._survivors.withdraw()
        self._checkpoints.forget()

    def _warn_once(self, why: Lack | None) -> None:
        """Says `why` the weights that are being trained have no copy, if that is so."""
        if why and not self._has_warned:
            self._has_warned = True
            may_use_disk = why is Lack.NO_ROOM and self._config.snapshot_memory_mb is None
            remedy = _REMEDIES.get(Lack.NO_DISK if may_use_disk else why, "")
            text = f"If the GPU fails, your model's trained weights will be lost, because {why}.{remedy}"
            Outlet(markup.notice(f"{text} You can also save them yourself with `torch.save`.", markup.UNSURE))

    def _follow(self, reach: Reach) -> None:
        self._reach = reach
        if self._config.snapshots:
            self.progress = InsideCell(self._checkpoints, reach, self._config.pace(), self._survivors.after_step)

    def _change_pace(self, _: Any) -> None:
        if self.progress:
            self.progress.pace = self._config.pace()

    @contextlib.contextmanager
    def _showing_progress(self) -> Iterator[None]:
        self._started = time.monotonic()
        try:
            yield
        finally:
            if self._line:
                self._line.show(markup.NOTHING)
            self._line = self._started = None

    def _on_progress(self) -> None:
        is_slow = self._started is not None and time.monotonic() - self._started > _QUIET_SECONDS
        if is_slow and self._can_update and not self._line:
            self._line = Outlet(markup.notice("Copying your tensors, so that a GPU error cannot lose them…"))
