"""One replay: the fast scan, then whichever further passes it needs."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Any, NamedTuple

from ..archive import write_for_replay
from ..machine import scratch
from ..moment import State, own_name
from ..objects import Status
from ..places import name_places
from ..program import is_users_module
from ..remarks import Remark, Topic
from ..report import Finding, Report
from .job import FULL, SCAN, TRACE, ExpectedCall, Job, Reads
from .passes import Passes, PassLimits, Stopped
from .process import Workers, libraries
from .progress import Listener, Progress
from .rereading import job_for_the_rest, joined
from .result import Result
from .verdict import Circumstances, decide

CENSUS_SECONDS = 10
_MOST_REREADINGS = 4
_QUICK_SECONDS, _OVERRUN = 60, 1.25
_SIGNS_OF_WEIGHTS = re.compile(r"\bnn\b|import|pretrained|[Mm]odel|Trainer|load\(|\.py\b")


class Options(NamedTuple):
    """The user's flags."""

    timeout: float | None = None
    full: bool = False
    """Skip the scan."""
    all: bool = False
    """Read every dataset that the code uses."""
    data_only: bool = False
    """The same, with as few of the code's steps as that takes."""
    network: bool = False
    """Let the code's requests through."""

    @property
    def reads(self) -> Reads:
        return Reads.DATA_ONLY if self.data_only else Reads.ALL if self.all else Reads.ONE


class Request(NamedTuple):
    """All that a replay needs."""

    job: Job
    circumstances: Circumstances
    options: Options
    memory_limit: int
    state: State | None = None
    """The variables to start from."""


class Session:
    """One replay. Making it reads the variables. Running it does not, so another thread may do that."""

    def __init__(self, workers: Workers, request: Request) -> None:
        self._workers, self._request, self._folder = workers, request, scratch.new_folder()
        reads = request.options.reads
        seconds = CENSUS_SECONDS if reads == Reads.ONE else None
        self._job = dataclasses.replace(request.job, reads=reads, census_seconds=seconds, network=request.options.network)
        self._circumstances, self._method = request.circumstances._replace(reads=reads), FULL
        self._known: Result | None = None
        """The best result so far, in case the replay is cut short."""
        try:
            if request.state:
                workers.warm_up(request.state.graph.modules)  # it imports while the archive is written
                self._write(request.state)
        except BaseException:
            scratch.remove(self._folder)
            raise

    def run(self, listener: Listener) -> Report:
        limits = PassLimits(self._request.memory_limit, self._request.options.timeout)
        self._listener, self._passes = listener, Passes(self._workers, self._folder, limits, listener)
        try:
            listener.progress(self._passes.progress)
            result = self._with_the_rest_read(self._explained(self._replay()))
            self._passes.end()
            return self._report(result)
        except KeyboardInterrupt:
            return self._cut_short(Topic.INTERRUPTED())
        except Stopped as stop:
            return self._cut_short(stop.why)
        except OSError as error:
            return self._cut_short(Topic.OUR_OWN_ERROR(error=str(error)))
        finally:
            scratch.remove(self._folder)

    def _cut_short(self, why: Remark) -> Report:
        self._workers.stop()
        progress = self._passes.progress
        why |= {"progress": str(progress)}
        known, readout = self._known, self._passes.readout
        if not known:
            return self._report(Result(self._method, why_stopped=why, checked=progress.checked, readout=readout))
        if readout is not known.readout:
            known.readout = readout.after(known.readout)
        return self._report(known, why_cut_short=why)

    def _report(self, result: Result, why_cut_short: Remark | None = None) -> Report:
        report, state = decide(result, self._circumstances, why_cut_short), self._request.state
        name_places(report, state.program if state else None, self._job.cells)
        return report

    def _replay(self) -> Result:
        if self._job.shortcut and (straight := self._by_the_shortcut()):
            return straight
        expected, scan = self._expected, None
        expects_nan = expected is not None and expected.kind == "nonfinite"
        if not (self._request.options.full or expects_nan) and self._may_have_weights() and (scan := self._scan()):
            if (
                scan.findings
                or self._is_for_the_data
                or not (self._must_go_on(scan) or scan.full_seconds <= _QUICK_SECONDS)
            ):
                return scan
            self._known = scan
            self._announce()
        result = self._full_replay(TRACE if expects_nan else FULL, scan)
        if not result.findings:
            return result
        if confirmed := self._confirmed(result):
            return confirmed
        return dataclasses.replace(result, findings=[], why_stopped=Topic.VALUES_NEEDED(names=result.stand_ins))

    def _by_the_shortcut(self) -> Result | None:
        """The result of going straight to the batch that failed, if the GPU's very fault comes there again."""
        expected, options = self._expected, self._request.options
        if expected and expected.kind != "nonfinite" and not options.full and options.reads == Reads.ONE:
            stage = "Going to the batch that failed"
            result = self._pass(SCAN, stage)
            if _needs_values(result):
                result = self._pass(FULL, stage)
            found = next(iter(result.findings), None)
            if found and found.same_fault(expected) and found.line == expected.line:
                return result
        self._job = dataclasses.replace(self._job, shortcut=None)
        return None

    @property
    def _is_for_the_data(self) -> bool:
        """Whether the passes skip batches, and so are not the run that the GPU made."""
        return self._job.reads == Reads.DATA_ONLY or self._job.is_rereading

    @property
    def _expected(self) -> Finding | None:
        return None if self._is_for_the_data else self._circumstances.expected

    def _explained(self, result: Result) -> Result:
        """The result with its trails and its census. Each pass ends the one before it, so their order matters."""
        result = self._followed(result)
        if any(finding.kind == "nonfinite" and finding.op != "backward" for finding in result.findings[:1]):
            return self._read_on(self._traced(result))
        return self._traced(self._read_on(result))

    def _read_on(self, result: Result) -> Result:
        if not self._job.is_rereading:
            self._known = result
        if result.findings and not self._job.is_rereading:
            self._announce()
        self._passes.read_on(result)
        return result

    def _with_the_rest_read(self, result: Result) -> Result:
        """The result after further passes, for the data that the code's own course did not let it read."""
        for _ in range(_MOST_REREADINGS):
            if not (job := job_for_the_rest(self._job, result)):
                break
            self._known, self._job = result, job
            if job.knows_a_fault:
                again = self._read_on(self._pass(SCAN if job.can_scan else FULL, "Reading the rest"))
            else:
                again = self._explained(self._replay())
            result = joined(result, again, job.reads)
        return result

    def _may_have_weights(self) -> bool:
        """Whether the code may use a model. Without any, a scan would only do the full replay's work twice."""
        if not self._request.state:
            return True
        graph = self._request.state.graph
        reaches_code = graph.functions or any(map(is_users_module, graph.modules))
        reaches_weights = any(name.startswith("torch.nn.") and name != "torch.nn.functional" for name in graph.modules)
        return bool(reaches_code or reaches_weights or _SIGNS_OF_WEIGHTS.search(self._job.cells[0].source))

    def _scan(self) -> Result | None:
        """The result of the fast scan, or None if it has met something that only the full replay can judge."""
        result = self._pass(SCAN, "Fast scan")
        if _needs_values(result):
            self._job = dataclasses.replace(self._job, can_scan=False)
        trusted = self._trusted(result)
        is_missing = self._expected and not (trusted and trusted.findings)
        if result.skipped_modules and self._job.can_scan and (is_missing or not trusted):
            self._job = dataclasses.replace(self._job, skips_modules=False)
            return self._scan()
        return trusted

    def _trusted(self, scan: Result) -> Result | None:
        if scan.ran_to_its_end:
            return self._confirmed_clean(scan)
        if not scan.findings or scan.findings[0].kind not in ("index", "range"):
            return None
        if expected := self._expected:
            return scan if scan.findings[0].same_fault(expected) else None
        return self._confirmed(scan)

    def _must_go_on(self, scan: Result) -> bool:
        return self._circumstances.is_rerun or scan.saw_nan_data

    def _full_replay(self, method: str, scan: Result | None) -> Result:
        def seconds_left(progress: Progress) -> float | None:
            if scan and scan.batches > progress.batches > 1:
                return progress.seconds * (scan.batches / (progress.batches - 1) - 1)
            return max(scan.full_seconds - progress.seconds, 0) if scan else None

        def note_nan_loss(result: Result) -> None:
            if not result.read_placeholders:
                self._known = result
                self._announce()

        self._method, job = FULL, dataclasses.replace(self._job, method=method)
        patience = _QUICK_SECONDS * _OVERRUN if scan and not self._circumstances.is_rerun else math.inf
        result = self._passes.run(
            job, "Full replay", shows_output=True, on_so_far=note_nan_loss, seconds_left=seconds_left, patience=patience
        )
        result = result or self._known
        assert result
        return result

    def _confirmed(self, result: Result) -> Result | None:
        """The result, if its fault survives another reading of the placeholders that Python has read."""
        if not result.read_placeholders:
            return result
        is_a_loss = result.findings[0].op == "backward"
        again = self._pass(
            result.method, "Confirming", opposite=True, ends_at_nan_loss=is_a_loss, record_from=result.record_from
        )
        first, second = result.findings[0], next(iter(again.findings), None)
        is_same = second and first.same_fault(second) and (first.line, first.call) == (second.line, second.call)
        return again if is_same else None

    def _confirmed_clean(self, scan: Result) -> Result | None:
        """A clean scan, once it can be trusted.

        A made-up loss can end a loop early. Unless every batch was seen, the other reading may get further.
        """
        if not scan.read_placeholders or scan.saw_every_batch or self._is_for_the_data or self._must_go_on(scan):
            return scan
        again = self._pass(SCAN, "Confirming", opposite=True)
        return max(scan, again, key=lambda one: sum(one.checked.values())) if again.ran_to_its_end else None

    def _traced(self, result: Result) -> Result:
        """The result with the origin of each NaN."""
        wanted = [finding for finding in result.findings if finding.kind == "nonfinite"]
        if result.method != FULL or not wanted:
            return result
        self._known, is_only_the_loss = result, wanted[0].op == "backward"
        traced = self._pass(TRACE, "Tracing where it began", ends_at_nan_loss=is_only_the_loss)
        if traced.findings and traced.findings[0].same_fault(wanted[0]):
            if not is_only_the_loss:
                return traced
            result.findings[result.findings.index(wanted[0])] = traced.findings[0]
        return result

    def _followed(self, result: Result) -> Result:
        """The result with its value's trail, which takes another pass if the fault came while the record was off."""
        if result.record_from is None:
            return result
        self._known = result
        self._announce()
        again = self._pass(result.method, "Following the value back", record_from=result.record_from)
        return again if again.findings and again.findings[0].same_fault(result.findings[0]) else result

    def _pass(self, method: str, stage: str, **options: Any) -> Result:
        self._method = method
        result = self._passes.run(dataclasses.replace(self._job, method=method, **options), stage)
        assert result
        return result

    def _announce(self) -> None:
        assert self._known
        self._listener.so_far(self._report(self._known))

    def _write(self, state: State) -> None:
        path, job = self._folder / "state", self._job
        with path.open("wb") as file:
            records = write_for_replay(state, file)
        job.archive, job.modules = str(path), libraries(state.graph.modules)
        job.kernel_names, job.is_rerun = state.program.variables(), self._circumstances.is_rerun
        if (expected := self._circumstances.expected) and expected.line and expected.call:
            job.expected_call = ExpectedCall(expected.line, expected.call)
        job.absent = sorted(set(state.program.variables()) - set(state.names))
        # With no GPU, `device` meant the CPU when the earlier cells ran, so their tensors are all there.
        job.checks_devices = bool(job.gpus) or not state.graph.spans
        doubts = [
            Topic.VARIABLE_DIFFERS(name=own_name(name), why=record.why)
            for name, record in records.items()
            if record.status in (Status.READ_LATE, Status.MAY_BE_OLDER) and name not in state.unremarked
        ]
        self._circumstances = self._circumstances._replace(caveats=[*doubts, *self._circumstances.caveats])


def _needs_values(scan: Result) -> bool:
    return scan.why_stopped is not None and Topic.of(scan.why_stopped) is Topic.VALUES_NEEDED
