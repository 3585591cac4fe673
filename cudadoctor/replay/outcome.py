"""What one pass has learned so far, and how it ends."""

from __future__ import annotations

import collections
import os
import threading
import time
from typing import NoReturn

from ..report import Finding, Report, listed
from .channel import Channel
from .job import FULL, SCAN, SCAN_CAVEAT, Job


class Outcome:
    """A pass ends by exiting its process, so no `except` or `finally` in the cell can interfere."""

    def __init__(self) -> None:
        self.caveats: list[str] = []
        self.notes: list[str] = []
        self.checked: collections.Counter[str] = collections.Counter()
        self.operations = self.batches = self.steps = 0
        self.errors_are_doubtful = False
        """Something was left out that the cell may have needed."""
        self.skipped_arithmetic = False
        self.placeholder_reads = 0
        self.stand_ins: set[str] = set()
        self.unchecked: set[str] = set()
        """Stand-ins that reached the checked argument of an op."""
        self.draws: set[str] = set()
        self.steering_draws: set[str] = set()
        """Random ops on whose results Python may have branched."""
        self.method = FULL

    def begin(self, job: Job, channel: Channel) -> None:
        self.method, self._channel, self._started = job.method, channel, time.monotonic()
        threading.Thread(target=self._report_progress, daemon=True).start()

    def restart_clock(self) -> None:
        self._started = time.monotonic()

    def caveat(self, text: str, may_cause_errors: bool = False) -> None:
        self.errors_are_doubtful |= may_cause_errors
        if text not in self.caveats:
            self.caveats.append(text)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def found(self, finding: Finding, drawn_by: str | None) -> NoReturn:
        self._mention_draws(self.steering_draws | ({drawn_by} if drawn_by else set()))
        if self.method == SCAN and self.skipped_arithmetic:
            self.caveat(SCAN_CAVEAT)
        self._finish(Report("", "replay", "found", findings=[finding]))

    def completed(self) -> NoReturn:
        if self.method == SCAN:
            self.inconclusive("The scan found nothing.")
        if self.stand_ins:
            self.inconclusive(f"The replay lacked the values of {listed(self.unchecked or self.stand_ins)}.")
        self._mention_draws(self.draws)
        self._finish(Report("", "replay", "clean"))

    def inconclusive(self, reason: str) -> NoReturn:
        self.caveats.insert(0, reason)
        self._finish(Report("", "replay", "inconclusive", summary=reason))

    def _mention_draws(self, draws: set[str]) -> None:
        if draws:
            self.caveat(f"{listed(draws)} drew random numbers on the GPU, and the CPU's are different ones.")

    def _finish(self, report: Report) -> NoReturn:
        if self.stand_ins:
            self.caveat(
                f"The GPU tensors in {listed(self.stand_ins)} had not been copied, so stand-ins took their place "
                "and nothing computed from them was checked."
            )
        report.add_caveats(*self.caveats)
        report.notes, report.checked = self.notes, dict(self.checked)
        report.method = SCAN if self.method == SCAN else FULL
        self._channel.send("result", report=report.to_dict(), read_placeholders=bool(self.placeholder_reads))
        os._exit(0)

    def _report_progress(self) -> None:
        while True:
            seconds, batches = time.monotonic() - self._started, max(self.batches, self.steps)
            self._channel.send("progress", batches=batches, operations=self.operations, seconds=seconds)
            time.sleep(0.25)


OUTCOME = Outcome()
"""Each pass has a process to itself."""
