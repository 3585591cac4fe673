"""Runs a replay from the right state, and shows its progress and its verdict."""

from __future__ import annotations

import re
import sys
import threading
import uuid
from collections.abc import Callable
from typing import Any

from IPython.display import publish_display_data

from ..advice import witnesses
from ..device.gpus import visible_gpus
from ..device.probe import ASSERT
from ..replay.session import Listener, Progress, Replayer, Request
from ..report import Report, publish
from ..snapshot.checkpoint import Checkpoints
from ..snapshot.reach import Reach
from ..snapshot.state import State
from . import cells, page
from .cells import Cell
from .config import CudaDoctor
from .incident import Incident


class Replays:
    def __init__(
        self, shell: Any, config: CudaDoctor, checkpoints: Checkpoints, reach_of: Callable[[str], Reach]
    ) -> None:
        self._shell, self._config, self._checkpoints, self._reach_of = shell, config, checkpoints, reach_of
        self._replayer = Replayer()
        self._busy = threading.Lock()

    def warm_up(self, modules: set[str]) -> None:
        namespace = self._shell.user_ns
        self._replayer.warm_up(modules | {type(namespace[name]).__module__ for name in witnesses(namespace)})

    def dismiss_worker(self) -> None:
        """A healthy notebook has no idle worker."""
        self._replayer.stop()

    def run(
        self, cell: Cell, incident: Incident | None, listener: Listener, timeout: float | None, full: bool
    ) -> Report:
        reach = self._reach_of(cell.source)
        extras = witnesses(self._shell.user_ns)
        is_rerun = bool(incident and incident.cell and _code(incident.cell.source) == _code(cell.source))
        recorded = next(iter(incident.report.findings), None) if incident else None
        with self._busy:
            self._replayer.warm_up(())  # it imports torch while the state is copied
            try:
                if incident:
                    state, caveats = incident.frozen.for_replay(reach, extras)
                else:
                    present = self._checkpoints.now(reach, self._config.snapshot_limits(patient=True))
                    state, caveats = State(present, is_for_replay=True), []
                    state.add_for_advice(extras)
                gpus, memory = visible_gpus(), self._config.worker_memory()
                request = Request(cell.source, state, gpus, memory, timeout, full, recorded, is_rerun)
                report = self._replayer.replay(request, listener)
            finally:
                if not incident:
                    self.dismiss_worker()
                if not (incident or self._config.snapshots):
                    self._checkpoints.forget()
        report.add_caveats(*caveats)
        report.context = "corrupted" if incident else "healthy" if gpus else "absent"
        report.started_from = _starting_point(incident)
        if is_rerun and report.findings and report.findings[0].value is None:
            _doubt_error(report)
        if recorded and (report.findings or (is_rerun and report.verdict == "clean")):
            report.matches_recorder = any(finding.same_fault(recorded) for finding in report.findings)
        if report.verdict == "clean":
            _explain_clean(report, incident, is_rerun)
        cells.name_places(self._shell, report, cell)
        publish(report)
        return report


def _code(source: str) -> list[str]:
    return [line.rstrip() for line in source.splitlines() if line.strip() and not line.lstrip().startswith("#")]


def _starting_point(incident: Incident | None) -> str:
    if not incident:
        return "your variables as they are now"
    if incident.frozen.is_late:
        return "what could still be read after the failure"
    return f"your variables as they were before {incident.cell.name if incident.cell else 'the failed cell'}"


def _doubt_error(report: Report) -> None:
    """On the GPU this very cell got as far as its fault, so an ordinary error may be the replay's own."""
    error = report.findings.pop()
    report.verdict = "inconclusive"
    report.summary = f"The GPU's failure was not reproduced. The replay stopped at `{error.line}` with {error.message}"
    report.add_caveats(report.summary)


def _explain_clean(report: Report, incident: Incident | None, is_rerun: bool) -> None:
    report.summary = "No bad value found"
    if not incident:
        return
    if not is_rerun and not incident.frozen.is_late:
        report.notes.append("This is not the code that failed. If it is your fix, restart and run it on the GPU.")
        return
    report.summary = "The GPU's failure was not reproduced"
    report.add_caveats("The GPU run failed and this one did not, so something differed between them.")
    why = (
        "The bad value may exist only on the GPU, from its random numbers or rounding, or inside a custom kernel."
        if incident.death.code == ASSERT
        else f"The GPU's error ({incident.death.message}) need not come from a bad value at all."
    )
    report.notes.append(f"{why} Restart, run `%cudadoctor guard on`, and run the cell on the GPU again.")


def _progress_line(progress: Progress) -> page.Block:
    return page.notice(f"Replaying on the CPU. {progress}")


class InCell:
    """Shows the replayed cell's output as it comes, below a line of progress."""

    def __init__(self, can_update: bool) -> None:
        self._line = page.Outlet() if can_update else None
        self._stage, self._prefix = "", uuid.uuid4().hex

    def progress(self, progress: Progress) -> None:
        if self._line:
            self._line.show(_progress_line(progress))
        elif progress.stage != self._stage:
            print(f"cudadoctor: {progress.stage}…")
        self._stage = progress.stage

    def output(self, event: dict[str, Any]) -> None:
        if event["event"] == "stream":
            getattr(sys, event["name"]).write(event["text"])
        else:
            transient = {"display_id": self._prefix + event["id"]} if event["id"] else None
            publish_display_data(event["data"], event["metadata"], transient=transient, update=event["update"])

    def finish(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        if self._line:
            self._line.show(page.NOTHING)


class InOutlet:
    """For a button, whose handler has no cell to print in."""

    def __init__(self, outlet: page.Outlet) -> None:
        self._outlet, self._printed = outlet, ""
        self.stopping = False

    def progress(self, progress: Progress) -> None:
        if self.stopping:
            raise KeyboardInterrupt
        lines = [line for line in re.split(r"[\r\n]", self._printed) if line.strip()][-3:]
        self._outlet.show(page.stack(_progress_line(progress), page.code("\n".join(lines)) if lines else page.NOTHING))

    def output(self, event: dict[str, Any]) -> None:
        self._printed = (self._printed + event.get("text", ""))[-1000:]
