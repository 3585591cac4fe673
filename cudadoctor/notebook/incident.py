"""A dead context: the report on it, the state from before it, and the card that says what to do."""

from __future__ import annotations

import contextlib
import textwrap
from typing import Any, Protocol

from ..device import assert_text
from ..device.probe import ASSERT, Sticky
from ..device.recorder import RECORDER
from ..report import Report, counted
from ..snapshot.frozen import Frozen
from ..snapshot.reach import edited_by, reach_of
from ..snapshot.saving import Saved, save_the_failure
from ..snapshot.store import Store
from . import cards, cells, keeping, page
from .cells import Cell
from .copying import Copying
from .front_ends import FrontEnd
from .page import NOTHING, Block


class Keeper(Protocol):
    """Where saves go. The user may change that after a save has failed."""

    copying: Copying

    @property
    def store(self) -> Store: ...
    @property
    def saves_need_a_path(self) -> bool: ...


class Incident:
    def __init__(self, death: Sticky, cell: Cell | None, frozen: Frozen, keeper: Keeper) -> None:
        self.death, self.cell, self.frozen, self._keeper = death, cell, frozen, keeper
        self.report = Report("corrupted", "probe", "inconclusive", error_code=death.code)
        self.report.summary = f"{death.message}. {death.explanation}"
        self.saved: Saved | None = None
        self.save_error: BaseException | None = None
        self._cells_run = len(frozen.checkpoint.graph.program.cells)
        self.used_by_other_cells: set[str] = set()
        self.edited: set[str] = set()
        """The variables that those cells may have changed in place."""
        self._assert_line: str | None = None
        self._names_at_save: set[str] = set()

    def note_cell(self, source: str, python: str) -> None:
        """One that is about to run, after the failure."""
        names = reach_of(python).names
        self.frozen.touched |= names
        if not self.is_its_cell(source):
            self.used_by_other_cells |= names
            self.edited |= edited_by(python)

    def without_its_cell(self, cells: list[str]) -> list[str]:
        """The history for a replay, in which the failed cell has not run."""
        if self.frozen.is_late or not self.cell or not self._cells_run:
            return cells
        at = self._cells_run - 1
        return cells[:at] + ["" if cell == cells[at] else cell for cell in cells[at:]]

    def is_its_cell(self, source: str) -> bool:
        return self.cell is not None and _code(self.cell.source) == _code(source)

    def diagnose(self, shell: Any, assert_line: str | None) -> None:
        """Fills in the report. An error of our own becomes a caveat, since the card and the save matter more."""
        report, self._assert_line = self.report, assert_line
        try:
            report.findings = RECORDER.culprits(self.death)
        except Exception as error:
            report.add_caveats(f"cudadoctor could not look for the value, because of an error of its own: {error}")
            return
        if report.findings:
            report.source, report.verdict = "recorder", "found"
        elif assert_line:
            report.notes.append(f"The GPU's own message points to {assert_text.family(assert_line)}.")
        if report.findings and self.death.code != ASSERT:
            report.add_caveats(f'The GPU said "{self.death.message}". That this value caused it is a guess.')
        if len(report.findings) > 1:
            report.add_caveats("Several streams had bad values, and which of them failed first is a guess.")
        if RECORDER.skipped:
            skipped = counted(RECORDER.skipped, "check")
            report.add_caveats(f"The recorder had no room for {skipped}, so it may have missed an earlier fault.")
        if not report.findings:
            report.add_caveats(self._why_nothing_was_seen())
        with contextlib.suppress(Exception):
            cells.name_places(shell, report)

    def _why_nothing_was_seen(self) -> str:
        if not RECORDER.is_on:
            return "The recorder was not running at the time, so the bad value is not known."
        return "The recorder saw no bad value. It cannot see inside compiled code or custom kernels."

    def save(self) -> None:
        """A failure is kept in `save_error`. A second call writes again only if that would change the file."""
        store, file = self._keeper.store, self.saved and self.saved.file
        is_in_place = file and file.path.exists() and file.path.parent == store.folder
        if (
            self.saved
            and is_in_place
            and not self.saved.why_no_latest
            and self._names_at_save >= set(self.frozen.new_names())
        ):
            self.saved, self.save_error = self.saved._replace(pushed_out=[]), None
            return
        try:
            self.saved, self.save_error = save_the_failure(self.frozen, store, self._occasion(), file), None
            self._names_at_save = set(self.frozen.new_names())
            self._keeper.copying.note_saved(self.saved)
        except (Exception, KeyboardInterrupt) as error:
            self.save_error = error

    def discard_save(self) -> None:
        if self.saved and self.saved.file:
            self.saved.file.delete()
        self.saved = None

    def _occasion(self) -> str:
        """What tells this failure from others, in the list of saves."""
        lines = [finding.line for finding in self.report.findings] + (
            self.cell.source.splitlines()[::-1] if self.cell else []
        )
        line = next((line.strip() for line in lines if line and line.strip()[:1] not in ("", "#")), "")
        name = self.cell.name if self.cell else "an unknown cell"
        return f"The GPU failed in {name}" + (
            f": `{textwrap.shorten(line.replace('`', ''), 70, placeholder='…')}`." if line else "."
        )

    def card(self, front_end: FrontEnd, saving: bool = False) -> Block:
        report = self.report
        if report.findings:
            answer = page.stack(*map(cards.diagnosis, report.findings), page.bullets(report.caveats))
        else:
            answer = page.stack(
                page.heading(f"The GPU has stopped: {self.death.message}"),
                page.sentence(" ".join([self.death.explanation, *report.notes])),
                page.sentence(" ".join([*report.caveats, self._how_to_find_it()])),
            )
        return page.box(
            page.BAD,
            answer,
            page.folded("The GPU's own message", page.code(self._assert_line)) if self._assert_line else NOTHING,
            page.divider(),
            page.sentence(
                "Nothing short of a restart brings the GPU back. It reports errors late, so the line in a "
                "traceback is probably innocent.",
                lead="The CUDA context is corrupted.",
            ),
            page.sentence("Saving your variables…") if saving else self.next_step(front_end),
        )

    def _how_to_find_it(self) -> str:
        aim = "find it" if self.death.code == ASSERT else "look for a bad index"
        shortcut = f" `%cudacheck` does that for {self.cell.name}." if self.cell else ""
        return f"To {aim}, put `%%cudacheck` at the top of the cell that failed, and run it again.{shortcut}"

    def next_step(self, front_end: FrontEnd) -> Block:
        if self.save_error:
            return page.sentence(keeping.why_not_saved(self.save_error), lead="Your variables are not saved.")
        if not self.saved:
            return page.sentence("`%cudadoctor restart` saves them first.", lead="Your variables are not saved yet.")
        then = keeping.after_restart(self.saved, self._keeper.saves_need_a_path)
        return page.stack(
            self.what_is_safe(),
            page.sentence(f"{front_end.restart}, then {then}." if then else f"{front_end.restart}.", lead="Next:"),
            page.command_button("Restart the kernel", "kernelmenu:restart") if front_end.runs_commands else NOTHING,
        )

    def what_is_safe(self) -> Block:
        assert self.saved
        moment = keeping.TOO_LATE if self.frozen.is_late else keeping.BEFORE_THE_CELL
        return keeping.what_is_safe(self.saved, self._keeper.store, moment)

    def reminder(self) -> Block:
        how = "`%cudadoctor restart` keeps your variables"
        return page.notice(f"The CUDA context is still corrupted, so the GPU needs a restart. {how}.", page.BAD)


def _code(source: str) -> list[str]:
    return [line.rstrip() for line in source.splitlines() if line.strip() and not line.lstrip().startswith("#")]
