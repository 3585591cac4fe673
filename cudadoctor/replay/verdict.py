"""Decides what a replay's result means. Nothing else gives a replay its verdict."""

from __future__ import annotations

from typing import NamedTuple

from ..report import Finding, Report, counted, duration, listed
from .job import FULL, SCAN
from .result import Result

_SCAN_FOUND = (
    "The fast scan found this in your real data, but the weights were not computed, so it may have passed over "
    "an earlier fault in the arithmetic. `--full` computes everything."
)
_SCAN_ONLY = (
    "Only the fast scan ran. It did not compute the model's outputs, so it cannot see a NaN, or a bad index that "
    "comes from them. `--full` computes everything{}."
)
_GUARD = "Restart, run `%cudadoctor guard on`, and run the cell on the GPU again."


class Failure(NamedTuple):
    """What happened on the GPU, and how the replay stands to it."""

    recorded: Finding | None
    other_error: str | None
    """CUDA's message, if that was not an assert."""
    is_rerun: bool
    """Whether this is the very cell that failed, with none of the user's later changes."""
    is_late: bool
    """Whether no checkpoint was taken before it."""
    may_be_fixed: bool
    """Whether a later cell may have changed something in a way that cannot be traced."""


class Circumstances(NamedTuple):
    context: str
    started_from: str
    caveats: list[str]
    notes: list[str]
    failure: Failure | None = None

    @property
    def is_rerun(self) -> bool:
        return bool(self.failure and self.failure.is_rerun)

    @property
    def expected(self) -> Finding | None:
        """What the replay should find."""
        return self.failure.recorded if self.failure and self.failure.is_rerun else None


def decide(result: Result, circumstances: Circumstances, why_cut_short: str | None = None) -> Report:
    """`why_cut_short` is for a result that a later pass did not get to improve on."""
    report = Report(circumstances.context, "replay", "inconclusive", started_from=circumstances.started_from)
    report.method, report.checked = SCAN if result.method == SCAN else FULL, result.checked
    report.notes = [*filter(None, [why_cut_short]), *result.notes, *circumstances.notes]
    if reason := _why_no_verdict(result, circumstances):
        report.summary = reason
        report.add_caveats(reason)
    elif result.findings:
        _found(report, result, circumstances)
    else:
        _clean(report, result, circumstances)
    report.add_caveats(*result.skipped, *result.caveats, *_differences(result), *circumstances.caveats)
    _compare_with_the_recorder(report, circumstances)
    return report


def _why_no_verdict(result: Result, circumstances: Circumstances) -> str | None:
    if result.findings:
        error = result.findings[0]
        if circumstances.is_rerun and error.value is None:  # on the GPU, this very cell got further
            return f"The GPU's failure was not reproduced. The replay stopped at `{error.line}` with {error.message}"
        return None
    if result.why_stopped:
        return result.why_stopped
    if result.stand_ins:
        return f"The replay lacked the values of {listed(result.unchecked or result.stand_ins)}."
    if result.skipped and not any(result.checked.values()):
        return f"Nothing was checked. {result.skipped[0]}"
    return None


def _found(report: Report, result: Result, circumstances: Circumstances) -> None:
    report.verdict, report.findings, expected = "found", result.findings, circumstances.expected
    if result.method == SCAN and result.skipped_arithmetic:
        if expected and result.findings[0].same_fault(expected):
            report.notes.append("The fast scan found this: the weights were not computed.")
        else:
            report.add_caveats(_SCAN_FOUND)


def _clean(report: Report, result: Result, circumstances: Circumstances) -> None:
    report.verdict, failure = "clean", circumstances.failure
    report.summary = "No bad value in the part that ran" if result.skipped else "No bad value found"
    if result.method == SCAN:
        batches = f" in {counted(result.batches, 'batch')}" if result.batches else ""
        report.summary = report.summary if result.skipped else f"The fast scan found no bad value{batches}"
        wait = f", which may take {duration(result.full_seconds)}" if result.full_seconds > 60 else ""
        report.add_caveats(_SCAN_ONLY.format(wait))
        if result.saw_nan_data:
            report.notes.append("Some data that went into the model holds NaN or infinity.")
    if not failure:
        return
    if not failure.is_rerun and not failure.is_late:
        report.notes.append(
            "This is not exactly what failed. If the change is your fix, restart and run it on the GPU."
        )
        return
    report.add_caveats("The GPU run failed and this one did not, so something differed between them.")
    if result.method == SCAN or result.skipped or failure.may_be_fixed:
        return
    report.summary = "The GPU's failure was not reproduced"
    if not failure.is_rerun:
        report.summary = "No bad value found in this code"
        why = "If it is your fix, restart and run it on the GPU. If the error comes back, a replay cannot see it."
    elif failure.other_error:
        why = f"The GPU's error ({failure.other_error}) need not come from a bad value at all."
    else:
        why = "The bad value may exist only on the GPU, from its random numbers or rounding, or inside a custom kernel."
    report.notes.append(f"{why} {_GUARD}" if failure.is_rerun else why)


def _differences(result: Result) -> list[str]:
    caveats = []
    if result.draws and (result.findings or not result.why_stopped):
        caveats.append(f"{listed(result.draws)} drew random numbers on the GPU, and the CPU's are different ones.")
    if result.stand_ins:
        caveats.append(
            f"The GPU tensors in {listed(result.stand_ins)} had not been copied, so stand-ins took their place "
            "and nothing computed from them was checked."
        )
    return caveats


def _compare_with_the_recorder(report: Report, circumstances: Circumstances) -> None:
    recorded = circumstances.failure and circumstances.failure.recorded
    if recorded and (report.findings or (circumstances.is_rerun and report.verdict == "clean")):
        report.matches_recorder = any(finding.same_fault(recorded) for finding in report.findings)
        if report.findings and not report.matches_recorder:
            why = (
                "The order of a `set`, or a file that has changed since, can cause that."
                if circumstances.is_rerun
                else "This may be a second fault."
            )
            report.add_caveats(f"On the GPU, the fault was another: {recorded.headline}. {why}")
