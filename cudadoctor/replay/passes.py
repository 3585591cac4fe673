"""Runs one pass after another in the worker, within the replay's limits, and follows their events."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import queue
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..machine import scratch
from ..machine.memory import size_text
from ..own_errors import OwnError
from ..remarks import Remark, Topic
from ..report import Census, Finding
from ..words import dataset_text
from .job import Job, Reads
from .process import Workers
from .progress import Listener, Progress
from .readout import Readout, Underway
from .result import Result

_POLL_SECONDS = 0.1
_CENSUS_GRACE = 2  # seconds, for a sample that is slow to load


class Stopped(Exception):
    """The replay has reached a limit."""

    def __init__(self, why: Remark) -> None:
        self.why = why


class PassLimits(NamedTuple):
    """The bytes and the seconds that all the passes of a replay may use."""

    memory: int
    timeout: float | None


class Passes:
    """The passes of one replay. Each goes on with its census after it has given its result, until the next begins."""

    def __init__(self, workers: Workers, folder: Path, limits: PassLimits, listener: Listener) -> None:
        self._workers, self._folder, self._limits, self._listener = workers, folder, limits, listener
        self._deadline = time.monotonic() + (limits.timeout or math.inf)
        self._numbers = itertools.count()
        self._databases: list[str] = []
        self._running: Job | None = None
        self._fork: int | None = None
        self._newest: Result | None = None
        self.progress = Progress()
        self.readout = Readout()
        """That of the newest pass."""

    def run(
        self,
        job: Job,
        stage: str,
        *,
        shows_output: bool = False,
        on_so_far: Callable[[Result], None] = lambda result: None,
        seconds_left: Callable[[Progress], float | None] = lambda progress: None,
        patience: float = math.inf,
    ) -> Result | None:
        """Runs one pass to its result. That is None if it has run for `patience` seconds."""
        self.end()
        folder = self._folder / str(next(self._numbers))
        self._running = job = dataclasses.replace(job, scratch=str(folder), copied_databases=self._databases)
        self._workers.get().send(job=dataclasses.asdict(job))
        result, self.readout = None, Readout()
        for event in self._events():
            match event["event"]:
                case "progress":
                    progress = Progress(
                        stage, event["batches"], event["operations"], event["seconds"], event["checked"]
                    )
                    progress.seconds_left = seconds_left(progress)
                    self._show(progress)
                    if progress.seconds > patience:
                        return None
                case "so_far":
                    on_so_far(Result.from_dict(event["result"]))
                case "result":
                    self._newest = result = Result.from_dict(event["result"])
                    result.readout = self.readout
                    if result.wants_to_write:
                        self._databases.append(result.wants_to_write)
                        return self.run(
                            job,
                            stage,
                            shows_output=shows_output,
                            on_so_far=on_so_far,
                            seconds_left=seconds_left,
                            patience=patience,
                        )
                    if not result.ran_to_its_end or job.reads != Reads.ONE:  # otherwise native output may still come
                        return result
                case "ended":
                    return result or Result(
                        job.method,
                        why_stopped=_crash(event["status"]),
                        checked=self.progress.checked,
                        readout=self.readout,
                    )
                case "nothing":
                    self._listener.progress(self.progress)  # which is when a listener can stop it
                case "stream" | "display" if shows_output:
                    self._listener.output(event)
        raise AssertionError("every pass has an end")

    def read_on(self, result: Result) -> None:
        """Lets the pass of a result go on with the data. That fills in the result, so an interrupt loses nothing."""
        if not (self._running and result is self._newest):
            return
        seconds, began = self._running.census_seconds, time.monotonic()
        for event in self._events():
            if event["event"] == "census":
                if census := _add_census(result.findings[0], event["census"]):
                    reading = Underway("", census.checked, census.samples, census.bad, time.monotonic() - began)
                    self._show(Progress.of_reading("Looking for more bad samples", reading))
            elif event["event"] == "advice":
                _take_advice(result.findings[0], Finding.from_dict(event["finding"]))
            elif event["event"] == "progress":
                self._show(self.progress)  # which is also when a listener can stop it
            if seconds is not None and time.monotonic() > began + seconds + _CENSUS_GRACE:
                break

    def _show(self, progress: Progress) -> None:
        """Shows the dataset that is being read, if there is one, and otherwise this."""
        self.progress = progress
        if reading := self.readout.underway:
            self.progress = Progress.of_reading(f"Reading {dataset_text(reading.dataset)}", reading)
            self.progress.checked = progress.checked
        self._listener.progress(self.progress)

    def end(self) -> None:
        """Ends whichever pass is still running."""
        if self._running and self._fork and self._workers.current:
            self._workers.current.kill(self._fork)
            for _ in self._events(has_limits=False):
                pass
        elif self._running:
            self._workers.stop()
            self._running = None

    def _events(self, has_limits: bool = True) -> Iterator[dict[str, Any]]:
        """The worker's events, up to the running pass's end."""
        worker, last_check = self._workers.current, 0.0
        while self._running and worker:
            if has_limits and time.monotonic() - last_check > _POLL_SECONDS:
                self._enforce_limits(worker.memory())
                last_check = time.monotonic()
            try:
                event = worker.events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                event = {"event": "nothing"}
            if event["event"] == "own_error":
                self._workers.stop()
                raise OwnError(event["traceback"])
            if event["event"] == "refused" and has_limits:
                raise Stopped(Topic.NETWORK_REFUSED(host=event["host"], line=event["line"]))
            if event["event"] == "began":
                self._fork = event["fork"]
            elif event["event"] == "readout" and has_limits:
                self.readout.update(event["readout"])
            elif event["event"] == "ended":
                if event.get("worker_too"):
                    self._workers.stop()
                scratch.remove(Path(self._running.scratch))
                self._running = self._fork = None
            yield event

    def _enforce_limits(self, memory: int) -> None:
        if time.monotonic() > self._deadline:
            raise Stopped(Topic.TIMED_OUT(seconds=self._limits.timeout))
        if memory > self._limits.memory:
            raise Stopped(Topic.OUT_OF_MEMORY(limit=size_text(self._limits.memory)))


def _add_census(finding: Finding, update: dict[str, Any] | None) -> Census | None:
    earlier = finding.census.rows if finding.census else []
    finding.census = Census(**update) if update else None
    if finding.census:
        earlier += finding.census.rows
        finding.census.rows = earlier
    return finding.census


def _take_advice(finding: Finding, advised: Finding) -> None:
    for name in ("hint", "cause", "explanation", "guess", "fix", "comparisons"):
        setattr(finding, name, getattr(advised, name))


def _crash(status: int) -> Remark:
    how = f"exited with status {status}"
    with contextlib.suppress(ValueError):
        how = f"crashed ({signal.Signals(-status).name})"
    return Topic.WORKER_DIED(how=how)
