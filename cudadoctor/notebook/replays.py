"""Starts a replay from the right state."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from ..advice import witnesses
from ..device.gpus import visible_gpus
from ..device.probe import ASSERT
from ..replay.process import Workers
from ..replay.progress import Listener
from ..replay.session import Options, Request, Session
from ..replay.verdict import Circumstances, Failure
from ..report import Report, listed, publish
from ..snapshot import modules
from ..snapshot.checkpoint import Checkpoints
from ..snapshot.kinds import is_imported
from ..snapshot.reach import Reach, edited_by
from ..snapshot.state import State
from . import cells
from .cells import Cell
from .config import CudaDoctor
from .incident import Incident

_NOT_USED = (
    "A cell after the failure may have changed {}. The replay starts from before the failure, so that change was "
    "probably not used. To use it, put those lines at the top of the `%%cudacheck` cell."
)


class Replays:
    def __init__(
        self, shell: Any, config: CudaDoctor, checkpoints: Checkpoints, reach_of: Callable[[str], Reach]
    ) -> None:
        self._shell, self._config, self._checkpoints, self._reach_of = shell, config, checkpoints, reach_of
        self._workers = Workers()
        self._busy = threading.Lock()
        self._stop_running: Callable[[], None] = lambda: None

    def warm_up(self, names: set[str]) -> None:
        namespace = self._shell.user_ns
        self._workers.warm_up(names | {type(namespace[name]).__module__ for name in witnesses(namespace)})

    def dismiss_worker(self) -> None:
        """A healthy notebook has no idle worker."""
        self._workers.stop()

    def prepare(
        self, cell: Cell, incident: Incident | None, options: Options, stop: Callable[[], None]
    ) -> Callable[[Listener], Report]:
        """Reads the variables, and gives the rest of the replay, which must be called once, from any thread.

        `stop` is called if another replay needs the worker.
        """
        self._stop_running()
        self._busy.acquire()
        self._stop_running = stop
        try:
            self._workers.warm_up(())  # it imports torch while the state is copied
            session = Session(self._workers, self._request(cell, incident, options))
        except BaseException:
            self._release(incident)
            raise

        def run(listener: Listener) -> Report:
            try:
                report = session.run(listener)
            finally:
                self._release(incident)
            cells.name_places(self._shell, report, cell)
            publish(report)
            return report

        return run

    def _release(self, incident: Incident | None) -> None:
        if not incident:
            self.dismiss_worker()
        if not (incident or self._config.snapshots):
            self._checkpoints.forget()
        self._stop_running = lambda: None
        self._busy.release()

    def _request(self, cell: Cell, incident: Incident | None, options: Options) -> Request:
        reach, extras, gpus = self._reach_of(cell.source), witnesses(self._shell.user_ns), visible_gpus()
        if incident:
            state, caveats = incident.frozen.for_replay(reach, extras)
        else:
            present = self._checkpoints.now(reach, self._config.snapshot_limits(patient=True))
            state, caveats = State(present, is_for_replay=True), []
            state.add_for_advice(extras)
        edited = modules.edited(modules.stamps_of(state.graph.modules) | (incident.frozen.stamps if incident else {}))
        caveats += [f"The file of `{name}` has been edited, and the replay used it as it is now." for name in edited]
        circumstances = Circumstances("healthy" if gpus else "absent", "your variables as they are now", caveats, [])
        history = state.program.cells
        if incident:
            history = incident.without_its_cell(history)
            circumstances = self._after(incident, cell, reach, caveats, has_new_code=bool(edited))
        return Request(cell.source, state, circumstances, options, gpus, self._config.worker_memory(), edited, history)

    def _after(
        self, incident: Incident, cell: Cell, reach: Reach, caveats: list[str], has_new_code: bool
    ) -> Circumstances:
        frozen, namespace = incident.frozen, self._shell.user_ns
        rebound = incident.used_by_other_cells.intersection(frozen.rebound_for(reach))
        # A change that the replayed cell makes again has been dealt with.
        changed = incident.edited - rebound - (set() if incident.is_its_cell(cell.source) else edited_by(cell.source))
        changed = {
            name for name in changed - set(frozen.new_names()) if name in namespace and not is_imported(namespace[name])
        }
        failure = Failure(
            recorded=next(iter(incident.report.findings), None),
            other_error=None if incident.death.code == ASSERT else incident.death.message,
            is_rerun=incident.is_its_cell(cell.source) and not (rebound or has_new_code),
            is_late=frozen.is_late,
            may_be_fixed=bool(changed),
        )
        notes = [_NOT_USED.format(listed(changed))] if changed and not frozen.is_late else []
        if cell.may_not_be_first:
            notes.append(
                f"This was {cell.name}, the last to fail. If an earlier one failed, put `%%cudacheck` on that."
            )
        name = incident.cell.name if incident.cell else "the failed cell"
        start = (
            "what could still be read after the failure"
            if frozen.is_late
            else f"your variables as they were before {name}"
        )
        return Circumstances("corrupted", start, caveats, notes, failure)
