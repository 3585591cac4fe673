"""Tries what cudadoctor assumes on this machine's GPU, and prints a table for a bug report.

This process never touches the GPU. Each check runs in a new one, since most of them kill their context.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from .race import MODES, race

PASSED, FAILED, LIMIT, NOT_RUN = "passed", "FAILED", "known limit", "not run"
_NO_GPU = 3
_SECONDS_IN_ALL, _SECONDS_FOR_A_CHECK, _SECONDS_OF_TIMING = 170, 40, 12
_COMPILED = "compiled_model_is_diagnosed"  # it comes last, and has all the time that is left

# Each is a function in checks.py.
CHECKS = {
    "probe_sees_an_assert": "The probe sees an assert",
    "recorder_names_the_value": "The recorder names the value, with the CPU far ahead",
    "late_copies_never_land": "Copies queued behind the fault never arrive",
    "large_tensor_is_summarized": "A large tensor is checked in under 16 MB",
    "assert_text_arrives": "The assert text arrives, and a flood of it does not hang",
    "pinned_batch_can_be_freed": "Freeing a pinned batch after the fault is safe",
    "guard_stops_the_value": "The guard stops a bad value, and the GPU lives",
    "copy_is_exact": "A tensor's copy is exact",
    _COMPILED: "The recorder names the value inside a compiled model",
}
# Each is a function in stories.py.
STORIES = {
    "training_is_saved": "A training is saved after the fault",
    "save_is_restored": "A new process restores it",
    "abort_is_reported": "An abort in native code is explained and saved first",
    "run_guards_and_saves": "`cudadoctor run --save` stops a script in time",
    "run_records": "`cudadoctor run --recorder` explains its failure",
}


class CheckResult(NamedTuple):
    """One row of the table."""

    status: str
    details: str


def announce(result: CheckResult) -> None:
    """Prints a result in a check's own process, for `_run` to read."""
    print("\n" + json.dumps(result), flush=True)


def main() -> int:
    deadline = time.monotonic() + _SECONDS_IN_ALL
    machine = _run("machine", deadline)
    print(f"cudadoctor selftest: {machine.details}\n", flush=True)
    if machine.status != PASSED:
        return _NO_GPU if machine.status == LIMIT else 1
    statuses = []
    _heading("Check", "Result", "Details")
    with tempfile.TemporaryDirectory(prefix="cudadoctor-selftest-", ignore_cleanup_errors=True) as folder:
        for name, title in sorted((CHECKS | STORIES).items(), key=lambda check: check[0] == _COMPILED):
            result = _run(name, deadline, folder)
            _row(title, *result)
            statuses.append(result.status)
    print()
    failures = statuses.count(FAILED) + (0 if _time_loops(deadline) else 1)
    print(f"\n{failures} failed. Please include all of this in a bug report." if failures else "\nNothing failed.")
    if NOT_RUN in statuses:
        print(f"{statuses.count(NOT_RUN)} were not run. Install what they need, and run the selftest again.")
    return 1 if failures else 0


def _run(name: str, deadline: float, folder: str = "") -> CheckResult:
    """The check prints results as it goes, so the last one stands if its process is then killed."""
    seconds = min(deadline - time.monotonic(), _SECONDS_IN_ALL if name == _COMPILED else _SECONDS_FOR_A_CHECK)
    blocking = "1" if name == "assert_text_arrives" else "0"
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        try:
            done = subprocess.run(
                [sys.executable, "-m", f"{__name__}.child", name, folder],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={**os.environ, "CUDA_LAUNCH_BLOCKING": blocking},
                timeout=seconds,
            )
        except subprocess.TimeoutExpired as expired:
            result = _last_result(expired.stdout or b"")
            if result and result.status == NOT_RUN:
                return result
            return CheckResult(FAILED, f"It did not finish in {max(seconds, 0):.0f} s.")
        if result := _last_result(done.stdout):
            return result
        errors.seek(0)
        last_words = errors.read().strip().rpartition("\n")[2][:200]
    ending = signal.Signals(-done.returncode).name if done.returncode < 0 else f"exit code {done.returncode}"
    return CheckResult(FAILED, f"Its process ended with {ending}. {last_words}")


def _last_result(output: bytes) -> CheckResult | None:
    results = [line for line in output.splitlines() if line.startswith(b'["')]
    return CheckResult(*json.loads(results[-1])) if results else None


def _time_loops(deadline: float) -> bool:
    try:
        times = race([sys.executable, "-m", f"{__name__}.loops"], MODES, _SECONDS_OF_TIMING, deadline)
    except TimeoutError:
        print("This machine was too slow to time the loops within three minutes.")
        return True
    except RuntimeError as error:
        print(f"Timing the loops {FAILED}: {error}")
        return False
    _heading("Small transformer", "Plain torch", *MODES[1:])
    for loop, plain in times["plain"].items():
        _row(loop, f"{plain * 1000:.2f} ms", *(f"{times[mode][loop] / plain:.2f}x" for mode in MODES[1:]))
    return True


def _heading(*cells: str) -> None:
    _row(*cells)
    _row(*["---"] * len(cells))


def _row(title: str, *cells: str) -> None:
    width = max(map(len, CHECKS.values()))
    padded = [title.ljust(width), *(cell.replace("|", "/").ljust(len(LIMIT)) for cell in cells)]
    print("| " + " | ".join(padded) + " |", flush=True)
