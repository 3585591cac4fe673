"""The notebook's cells: which one a line is in, and which one failed."""

from __future__ import annotations

import linecache
import sys
from typing import Any, NamedTuple

from ..device.probe import is_cuda_error, library_behind, sticky_in
from ..program import Program
from ..report import Report
from ..rules.sites import traceback_frames


class Cell(NamedTuple):
    source: str
    name: str
    lines_above: int = 0
    """The magic's own line, for the body of `%%cudacheck`."""
    may_not_be_first: bool = False
    """For a cell that failed, if an earlier one may have killed the context."""

    def place_of(self, text: str, number: int) -> str:
        """IPython drops and joins lines as it transforms a cell, so `number` may be too small."""
        lines = enumerate(self.source.splitlines(), 1)
        found = next((at for at, line in lines if at >= number and line.strip() == text), None)
        return f"{self.name}, line {found + self.lines_above}" if found else self.name


def numbered(shell: Any, source: str) -> Cell:
    """The cell that has just run."""
    history = shell.history_manager.input_hist_raw
    is_newest = history[-1].strip() == source.strip()
    return Cell(source, f"cell {len(history) - 1}" if is_newest else "the failed cell")


def _cell_of(shell: Any, file: str) -> Cell | None:
    python, history = "".join(linecache.getlines(file)).strip(), shell.history_manager
    for number in reversed(range(len(history.input_hist_parsed))) if python else ():
        if history.input_hist_parsed[number].strip() == python:
            return Cell(history.input_hist_raw[number], f"cell {number}")
    return None


def first_to_kill_the_gpu(shell: Any, program: Program) -> Cell | None:
    """After a late load. Later cells fail too, and only IPython 9 remembers more than the last error."""
    history = shell.history_manager
    for number, error in sorted(getattr(history, "exceptions", {}).items()):
        # cuBLAS or cuDNN may be the first to notice an assert, but their errors can also pass.
        own, following = (RuntimeError(history.exceptions.get(at, error)["evalue"]) for at in (number, number + 1))
        is_fatal = sticky_in(own) or (library_behind(own) and sticky_in(following))
        if is_fatal and number < len(history.input_hist_raw):
            return Cell(history.input_hist_raw[number], f"cell {number}")
    error = getattr(sys, "last_value", None)
    frames = traceback_frames(error.__traceback__) if error and is_cuda_error(error) else []
    outermost = next((frame for frame, _ in reversed(frames) if program.runs_in(frame)), None)
    cell = outermost and _cell_of(shell, outermost.f_code.co_filename)
    return cell and cell._replace(may_not_be_first=not hasattr(history, "exceptions"))


def name_places(shell: Any, report: Report, replayed: Cell | None = None) -> None:
    for finding in report.findings:
        if finding.file and finding.line and finding.lineno:
            # The worker compiles the replayed cell under a name of its own.
            cell = _cell_of(shell, finding.file) or (replayed if finding.file.startswith("<") else None)
            elsewhere = None if finding.file.startswith("<") else f"{finding.file}, line {finding.lineno}"
            finding.where = cell.place_of(finding.line, finding.lineno) if cell else elsewhere
