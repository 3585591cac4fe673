"""One replay from start to verdict: the fast scan, then whichever further passes it needs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import queue
import re
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..program import MAIN, is_users_module
from ..report import Finding, Report, counted
from ..snapshot import archive, scratch
from ..snapshot.memory import size_text
from ..snapshot.records import Status
from ..snapshot.state import State
from .job import FULL, SCAN, SCAN_CAVEAT, TRACE, Job
from .process import Worker

_POLL_SECONDS = 0.1
_SIGNS_OF_WEIGHTS = re.compile(r"\bnn\b|import|pretrained|[Mm]odel|Trainer|load\(")


class Request(NamedTuple):
    source: str
    state: State
    gpus: list[dict[str, Any]]
    memory_limit: int
    timeout: float | None = None
    full: bool = False
    recorded: Finding | None = None
    """What the recorder saw on the GPU."""
    is_rerun: bool = False
    """Whether this is the very cell that the recorder watched."""


@dataclasses.dataclass
class Progress:
    stage: str = "Starting"
    batches: int = 0
    operations: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        if not self.operations and not self.batches:
            return self.stage
        count, noun = (self.batches, "batch") if self.batches else (self.operations, "operation")
        return f"{self.stage}: {counted(count, noun)}, {count / max(self.seconds, 1e-3):,.1f} a second"


class Listener(Protocol):
    def progress(self, progress: Progress) -> None: ...
    def output(self, event: dict[str, Any]) -> None: ...


class _Stopped(Exception):
    pass


class _Outcome(NamedTuple):
    report: Report
    read_placeholders: bool = False

    @property
    def finding(self) -> Finding | None:
        return self.report.findings[0] if self.report.findings else None


class Replayer:
    """Owns the worker, which may be started ahead of need."""

    def __init__(self) -> None:
        self._worker: Worker | None = None

    def warm_up(self, modules: Iterable[str]) -> None:
        self.worker().send(warm=_libraries(modules))

    def worker(self) -> Worker:
        if self._worker and not self._worker.is_alive:
            self.stop()
        self._worker = self._worker or Worker()
        return self._worker

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None

    def replay(self, request: Request, listener: Listener) -> Report:
        """The report's `context` is left for the caller to fill in."""
        folder = scratch.new_folder()
        session = _Session(self, request, listener, folder)
        try:
            self.warm_up(request.state.graph.modules)  # it imports while the archive is written
            report = session.run()
            report.add_caveats(*session.doubts)
            return report
        except (KeyboardInterrupt, _Stopped, OSError) as error:
            self.stop()
            reason = str(error) or "You interrupted the replay"
            return _inconclusive(f"{reason}. It had got this far: {session.progress}.")
        finally:
            scratch.remove(folder)


class _Session:
    def __init__(self, replayer: Replayer, request: Request, listener: Listener, folder: Path) -> None:
        self._replayer, self._request, self._listener, self._folder = replayer, request, listener, folder
        self._deadline = time.monotonic() + (request.timeout or math.inf)
        self._numbers = itertools.count()
        self.progress = Progress()
        self.doubts: list[str] = []
        """About variables that may not be as they were before the cell."""

    def run(self) -> Report:
        request = self._request
        self._listener.progress(self.progress)
        job = self._prepare()
        expects_nan = request.is_rerun and request.recorded and request.recorded.kind == "nonfinite"
        if not (request.full or expects_nan) and self._may_have_weights() and (report := self._scan(job)):
            return report
        outcome = self._pass(job, TRACE if expects_nan else FULL, "Full replay", show_output=True)
        finding = outcome.finding
        if finding and not self._is_confirmed(job, FULL, outcome):
            report = _inconclusive("The replay failed on a value that depends on stand-ins, so it proves nothing.")
            report.add_caveats(*outcome.report.caveats)
            return report
        if finding and finding.kind == "nonfinite" and not expects_nan:
            traced = self._pass(job, TRACE, "Tracing where it began")
            if traced.finding and traced.finding.same_fault(finding):
                return traced.report
        return outcome.report

    def _may_have_weights(self) -> bool:
        """Without any, a scan would only do the full replay's work twice."""
        graph = self._request.state.graph
        reaches_code = graph.files or any(map(is_users_module, graph.modules))
        reaches_weights = any(name.startswith("torch.nn.") and name != "torch.nn.functional" for name in graph.modules)
        return bool(reaches_code or reaches_weights or _SIGNS_OF_WEIGHTS.search(self._request.source))

    def _scan(self, job: Job) -> Report | None:
        """The scan can only find. Whatever else it meets is left to the full replay."""
        outcome = self._pass(job, SCAN, "Fast scan")
        recorded = self._request.recorded if self._request.is_rerun else None
        finding = outcome.finding
        if finding is None or finding.kind not in ("index", "range"):
            return None
        if recorded is None:
            return outcome.report if self._is_confirmed(job, SCAN, outcome) else None
        if not finding.same_fault(recorded):
            return None
        report = outcome.report
        report.caveats = [caveat for caveat in report.caveats if caveat != SCAN_CAVEAT]
        report.exact = not report.caveats
        report.notes.append("The fast scan found this: the weights were not computed.")
        return report

    def _is_confirmed(self, job: Job, method: str, outcome: _Outcome) -> bool:
        """A placeholder that Python has read can steer anything, so the fault must survive another reading."""
        if not outcome.read_placeholders:
            return True
        first, second = outcome.finding, self._pass(job, method, "Confirming", opposite=True).finding
        return bool(
            first and second and first.same_fault(second) and (first.line, first.call) == (second.line, second.call)
        )

    def _prepare(self) -> Job:
        state = self._request.state
        path = self._folder / "state"
        with path.open("wb") as file:
            records = archive.write_for_replay(state, file)
        self.doubts = [
            f"`{name.rpartition(':')[2]}` {record.why}."
            for name, record in records.items()
            if record.status in (Status.READ_LATE, Status.MAY_BE_OLDER) and name not in state.unremarked
        ]
        gpus = self._request.gpus
        return Job(
            source=self._request.source,
            archive=str(path),
            scratch="",
            history=state.program.cells,
            absent=sorted(set(state.program.variables()) - set(state.names)),
            gpus=gpus,
            # With no GPU, `device` meant the CPU when the earlier cells ran, so their tensors are all there.
            checks_devices=bool(gpus) or not state.graph.spans,
            environment=dict(os.environ),
            modules=_libraries(state.graph.modules),
        )

    def _pass(self, job: Job, method: str, stage: str, opposite: bool = False, show_output: bool = False) -> _Outcome:
        worker, folder = self._replayer.worker(), self._folder / str(next(self._numbers))
        job = dataclasses.replace(job, method=method, opposite=opposite, scratch=str(folder))
        worker.send(job=dataclasses.asdict(job))
        outcome, last_check = None, 0.0
        while True:
            if time.monotonic() - last_check > _POLL_SECONDS:
                self._enforce_limits(worker)
                last_check = time.monotonic()
            try:
                event = worker.events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if event["event"] == "progress":
                self.progress = Progress(stage, event["batches"], event["operations"], event["seconds"])
                self._listener.progress(self.progress)
            elif event["event"] == "result":
                outcome = outcome or _Outcome(Report.from_dict(event["report"]), event["read_placeholders"])
            elif event["event"] == "ended":
                break
            elif show_output:
                self._listener.output(event)
        if event.get("worker_too"):
            self._replayer.stop()
        scratch.remove(folder)
        return outcome or _Outcome(_inconclusive(_crash(event["status"])))

    def _enforce_limits(self, worker: Worker) -> None:
        if time.monotonic() > self._deadline:
            raise _Stopped(f"The replay reached its timeout of {self._request.timeout:g} seconds")
        if worker.memory() > self._request.memory_limit:
            limit = size_text(self._request.memory_limit)
            raise _Stopped(f"The replay outgrew its memory limit of {limit} (`CudaDoctor.worker_memory_mb`)")


def _inconclusive(reason: str) -> Report:
    return Report("", "replay", "inconclusive", exact=False, caveats=[reason], summary=reason)


def _crash(status: int) -> str:
    how = f"exited with status {status}"
    with contextlib.suppress(ValueError):
        how = f"crashed ({signal.Signals(-status).name})"
    return f"The worker {how} before the cell had finished. Your kernel was not affected."


def _libraries(modules: Iterable[str]) -> list[str]:
    """Not the user's own modules, whose top-level code belongs inside the sandbox."""
    return sorted(name for name in modules if name in sys.modules and name != MAIN and not is_users_module(name))
