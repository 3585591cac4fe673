"""The notebook's GPU: the switches, the probe after each cell, and what happens when the context has died."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from IPython.core.error import UsageError

from ...device.diagnosis import diagnose
from ...device.pinned import make_freeing_safe
from ...device.probe import ASSERT, Sticky, devices_in_use, is_cuda_error, library_behind, probe
from ...device.recorder import Recorder
from ...device.startup import when_cuda_starts
from ...moment import keep_alive
from ...places import Cell
from ...render import markup
from ...replay.fetching import name_sample
from ...replay.session import Options
from ...report import Report, publish
from ...rules.sites import traceback_frames
from ...trails import births
from ..incident import Incident
from ..notebook import Notebook
from ..outlets import Outlet
from ..replays.replay import Replay, Replays
from ..replays.requests import cells_so_far
from ..saves import save_cards
from ..saves.restart import Restarter
from ..widgets.prompt import Prompt
from ..widgets.showing import replay_in_cell
from . import cells
from .folding import AssertFilter
from .guarding import CellGuard


class CorruptedContext(RuntimeError):
    """Stops Run All at a cell that killed the context without raising anything."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class Watch:
    """The part of the extension that needs torch."""

    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._shell = notebook.shell
        self._engine = notebook.engine
        self._replays = Replays(notebook)
        self._restarter = Restarter(notebook)
        self._recorder = Recorder(notebook.program, _warn)
        self._guard = CellGuard(notebook)
        self._asserts = AssertFilter()
        self.incident: Incident | None = None
        self._failed_cell: Cell | None = None
        self._unexamined: Cell | None = None  # a cell whose probe was interrupted
        self.can_free_safely = True
        when_cuda_starts(self._protect_pinned_batches)

    def _protect_pinned_batches(self) -> None:
        self.can_free_safely = make_freeing_safe()

    def start(self) -> None:
        """Starts watching, as torch is imported, or as the extension is loaded if that comes later."""
        self._engine.switch(on=True)
        self._fold_asserts()
        if not self.incident and (death := probe()):
            cell = cells.first_to_kill_the_gpu(self._shell, self._notebook.program)
            self._open_incident(death, cell, getattr(sys, "last_value", None))
        self.apply_switches()

    def stop(self) -> None:
        self._asserts.stop()
        self.apply_switches()
        self._replays.dismiss_worker()

    def apply_switches(self) -> None:
        config, is_watched = self._notebook.config, self._notebook.is_watched
        self._recorder.switch(on=is_watched and config.recorder)
        self._guard.switch(on=is_watched and config.guard)
        self._engine.switch(on=is_watched)
        births.switch(on=is_watched)

    @property
    def is_recording(self) -> bool:
        return self._recorder.is_on

    def state_of_context(self) -> str | None:
        """The context's state in words, or None if there is no context."""
        if self.notice_earlier_failure():
            return "corrupted: the GPU needs a restart"
        return "healthy" if devices_in_use() else None

    def replay_in_cell(self, source: str | None, options: Options, *, from_top: bool) -> None:
        """Replays the body of `%%cudacheck`, or else the cell that failed."""
        self.notice_earlier_failure()
        body = None if source is None else Cell(source, "this cell", lines_above=1)
        if from_top:
            if not (replayed := cells_so_far(self._notebook, self.incident, instead=body)):
                raise UsageError("No cell has run yet, so there is nothing to replay.")
            replay = Replay(self._replays, replayed, is_from_top=True)
        elif cell := body or self._failed_cell:
            replay = Replay(self._replays, [cell])
        else:
            raise UsageError(
                "No failed cell is known. Put %%cudacheck on the first line of the cell to check, "
                "or use %cudacheck --from-top to replay all the cells that have run."
            )
        replay_in_cell(self._notebook, replay, options)

    def save(self) -> None:
        self._restarter.save(Outlet, self.notice_earlier_failure())

    def restart(self, *, discard: bool) -> None:
        self._restarter.restart(Outlet, self.notice_earlier_failure(), discard=discard)

    def dismiss_worker(self) -> None:
        self._replays.dismiss_worker()

    def before_cell(self) -> None:
        self._fold_asserts()
        if self.incident:
            keep_alive(self._notebook.program)
        elif devices_in_use() and self._engine.copying.is_unsettled:
            self.notice_earlier_failure()

    def notice_earlier_failure(self) -> Incident | None:
        """The incident, if the context is dead. A thread or a widget's callback can kill the context between cells."""
        if not self.incident and (death := probe()):
            self._open_incident(death, self._unexamined, None)
        return self.incident

    def after_cell(self, result: Any) -> None:
        try:
            self._guard.after_cell(result and result.error_in_exec)
            if not self.incident:
                self._examine(result)
                return
            self.incident.after_cell()
            if not self._notebook.has_spoken:
                Outlet(self.incident.reminder())
        finally:
            self._asserts.stop()

    def _fold_asserts(self) -> None:
        if self._notebook.has_kernel:
            self._asserts.start()

    def _examine(self, result: Any) -> None:
        error = result and result.error_in_exec
        self._unexamined = cell = result and cells.numbered(self._shell, result.info.raw_cell)
        if death := probe():
            if result and result.success:
                self._stop_run_all(result, death)
            self._open_incident(death, cell, error)
            return
        self._unexamined = None
        self._recorder.forget()
        if error and not self._notebook.has_spoken:
            self._failed_cell = cell
        if is_cuda_error(error) and devices_in_use():
            Outlet(markup.notice(f"{_passing_error(error)} The GPU still works, so no restart is needed."))
        is_bad_value = self._notebook.config.autosave and isinstance(getattr(error, "report", None), Report)
        with self._notebook.copying_line.allowed():
            saved = self._engine.after_cell(error or (result and result.error_before_exec), is_bad_value=is_bad_value)
        if saved and saved.file and is_bad_value:
            self._notebook.findings.keep_with(saved.file)
            Outlet(save_cards.after_the_guard(is_waiting=bool(self._engine.resuming)))

    def _stop_run_all(self, result: Any, death: Sticky) -> None:
        result.error_in_exec = error = CorruptedContext(
            f"This cell raised nothing, but the GPU failed: {death.message}"
        )
        self._shell.showtraceback((CorruptedContext, error, None))

    def _open_incident(self, death: Sticky, cell: Cell | None, error: BaseException | None) -> None:
        """Deals with a dead context. The state is frozen first, and saved whatever becomes of the diagnosis."""
        notebook, autosave = self._notebook, self._notebook.config.autosave
        keep_alive(notebook.program, error)
        self.incident = incident = Incident(death, cell, self._engine.freeze(), notebook)
        self._replays.note_failure(incident)
        self._failed_cell = cell
        notebook.has_spoken = True
        lead = None
        try:
            with contextlib.suppress(KeyboardInterrupt):
                incident.assert_line = self._asserts.own_assert() if death.code == ASSERT else None
                lead = diagnose(incident.report, death, self._recorder, incident.assert_line)
            publish(incident.report)
            prompt = Prompt(notebook, incident, is_saving=autosave)
        finally:
            if autosave:
                incident.save()
        if autosave:
            prompt.redraw()
        if notebook.config.name_samples:
            with contextlib.suppress(KeyboardInterrupt):
                frames = [frame for frame, _ in traceback_frames(error.__traceback__ if error else None)]
                incident.shortcut = name_sample(incident.report, lead, frames)
                prompt.add_sample()
                incident.keep_the_diagnosis()
        prompt.offer(cell and Replay(self._replays, [cell]), self._restarter)
        self._replays.warm_up(incident.modules)


def _warn(text: str) -> None:
    Outlet(markup.notice(text, markup.UNSURE))


def _passing_error(error: BaseException) -> str:
    """What to say of a CUDA error that left the context healthy."""
    if "out of memory" in str(error):
        return "The GPU ran out of memory."
    if library := library_behind(error):
        return f"An error from {library} often means that the GPU is out of memory, so try a smaller batch."
    return "This CUDA error is not permanent."
