"""The newest diagnosis. It is kept beside the save, so that its list of samples needs no second replay."""

from __future__ import annotations

import contextlib

from ..machine import scratch
from ..render import markup
from ..render.files import NotAReport, json_of, read_report
from ..render.markup import NOTHING, Markup
from ..report import Report, last_report, publish
from ..saves import Save


class Findings:
    """The report that `%cudadoctor show` shows, and the save that it is kept with."""

    def __init__(self) -> None:
        self.report: Report | None = None
        self._save: Save | None = None
        self._written: Report | None = None
        self._is_of_a_failure = False
        self._is_of_its_cell = False
        """Whether it is from a replay of the very cell that failed."""

    def note_failure(self, report: Report) -> None:
        """Takes the report on a dead context, which has no save yet."""
        self.report = report
        self._save = None
        self._is_of_a_failure = True
        self._is_of_its_cell = False

    def note(self, report: Report | None, is_rerun: bool = False) -> None:
        """Takes a newer report, unless it has less to say, or is of a fix that the user is trying for the failure."""
        kept = self.report
        if not report or report is kept or not report.findings:
            return
        if kept and kept.bad_samples and (not report.bad_samples or _is_shorter(report, kept)):
            return
        is_another = not is_rerun and (self._is_of_its_cell or not report.matches_recorder)
        if kept and kept.findings and self._is_of_a_failure and is_another:
            return
        self.report = report
        self._is_of_its_cell = is_rerun and report.source == "replay"
        self.keep_with(self._save)

    def keep_with(self, save: Save | None) -> None:
        self._save = save
        if save and self.report and self.report.findings and save.path.exists():
            with contextlib.suppress(OSError):  # the disk may be full, and the save matters more
                with scratch.replacing(save.report_path) as file:
                    file.write(json_of(self.report).encode())
                self._written = self.report

    def is_kept(self, report: Report) -> bool:
        return report is self._written and self._save is not None and self._save.report_path.exists()

    def bring_back(self, save: Save) -> Markup:
        """Takes the report of a save that is being restored, unless there is a newer one. It says so, if that helps."""
        with contextlib.suppress(NotAReport):
            if not self.report:
                self.report = read_report(save.report_path)
                if not last_report():
                    publish(self.report)
                if self.report.bad_samples:
                    return markup.aside("`%cudadoctor show` lists the bad samples again.")
        return NOTHING


def _is_shorter(report: Report, kept: Report) -> bool:
    """Whether a report is of the same fault, and has read less of the data."""
    if not (kept.findings and kept.findings[0].line == report.findings[0].line):
        return False
    own, earlier = ({(one.dataset, one.index) for one in which.bad_samples} for which in (report, kept))
    return own < earlier and sum(one.checked for one in report.coverage) < sum(one.checked for one in kept.coverage)
