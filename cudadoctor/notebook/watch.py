"""The notebook's GPU: the switches, the probe after each cell, and what happens when the context has died."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from ..device.guard import GUARD
from ..device.pinned import make_freeing_safe
from ..device.probe import ASSERT, Sticky, devices_in_use, is_cuda_error, library_behind, probe
from ..device.recorder import RECORDER
from ..device.startup import when_cuda_starts
from ..replay.progress import Progress
from ..replay.session import Options
from ..report import publish
from ..snapshot.frozen import keep_alive
from . import cells, page
from .cells import Cell
from .folding import AssertFilter
from .incident import Incident
from .prompt import Prompt
from .replays import Replays
from .restart import Restarter
from .showing import InCell, Prepare, show_result
from .training import Training

if TYPE_CHECKING:
    from .doctor import Doctor


class CorruptedContext(RuntimeError):
    """Stops Run All at a cell that killed the context without raising anything."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class Watch:
    def __init__(self, doctor: Doctor) -> None:
        self._doctor, self._shell, self._copying = doctor, doctor.shell, doctor.copying
        self.replays = Replays(doctor.shell, doctor.config, doctor.copying.checkpoints, doctor.reach_of)
        self.restarter, self._training = Restarter(doctor), Training(doctor.copying, doctor.config)
        self.incident: Incident | None = None
        self.prompt: Prompt | None = None
        self.failed_cell: Cell | None = None
        self._unexamined: Cell | None = None  # a cell whose probe was interrupted
        self._asserts, self._is_guarding = AssertFilter(), False
        RECORDER.program = GUARD.program = doctor.program
        RECORDER.notify = GUARD.notify = lambda text: page.Outlet(page.notice(text, page.UNSURE))
        GUARD.annotate = lambda report: cells.name_places(doctor.shell, report)
        when_cuda_starts(make_freeing_safe)

    def start(self) -> None:
        """As torch is imported, or as the extension is loaded if that comes later."""
        self._copying.torch_was_imported()
        self._fold_asserts()
        if not self.incident and (death := probe()):
            cell = cells.first_to_kill_the_gpu(self._shell, self._doctor.program)
            self._open_incident(death, cell, getattr(sys, "last_value", None))
        self.apply_switches()

    def stop(self) -> None:
        self._asserts.stop()
        self.apply_switches()
        self.replays.dismiss_worker()

    def apply_switches(self) -> None:
        config, is_attached = self._doctor.config, self._doctor.is_attached
        RECORDER.switch(is_attached and config.recorder)
        self._training.switch(is_attached)
        guarding = is_attached and config.guard
        if guarding != self._is_guarding:
            (GUARD.hold if guarding else GUARD.release)()
            self._is_guarding = guarding

    @property
    def is_recording(self) -> bool:
        return RECORDER.is_on

    def describe_context(self) -> str | None:
        """None if there is none."""
        if self.notice_earlier_failure():
            return "corrupted: the GPU needs a restart"
        return "healthy" if devices_in_use() else None

    def replay_in_cell(self, source: str | None, options: Options) -> None:
        """Replays the body of `%%cudacheck`, or else the cell that failed."""
        self.notice_earlier_failure()
        replayed, front_end = (
            self.failed_cell if source is None else Cell(source, "this cell", lines_above=1),
            self._doctor.front_end,
        )
        if replayed is None:
            raise UsageError("No failed cell is known. Put %%cudacheck on the first line of the cell to check.")
        listener = InCell(front_end.can_update, lambda report: cells.name_places(self._shell, report, replayed))
        prepare = self._preparer(replayed)
        try:
            listener.progress(Progress())
            report = prepare(options, lambda: None)(listener)
        except OSError as error:
            raise UsageError(f"The replay could not start: {error}. Your kernel was not affected.") from None
        finally:
            listener.finish()
        show_result(report, options, prepare, front_end.can_update, front_end.has_buttons)

    def _preparer(self, cell: Cell) -> Prepare:
        return lambda options, stop: self.replays.prepare(cell, self.incident, options, stop)

    def before_cell(self) -> None:
        self._fold_asserts()
        if self.incident:
            keep_alive(self._doctor.program)
        elif devices_in_use() and self._copying.is_unsettled:
            self.notice_earlier_failure()

    def notice_earlier_failure(self) -> Incident | None:
        """A thread or a widget's callback can kill the context between cells."""
        if not self.incident and (death := probe()):
            self._open_incident(death, self._unexamined, None)
        return self.incident

    def after_cell(self, result: Any) -> None:
        try:
            if not self.incident:
                self._examine(result)
            elif not self._doctor.has_spoken:
                page.Outlet(self.incident.reminder())
        finally:
            self._asserts.stop()

    def _fold_asserts(self) -> None:
        if hasattr(self._shell, "kernel"):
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
        RECORDER.forget()
        if error and not self._doctor.has_spoken:
            self.failed_cell = cell
        if is_cuda_error(error) and devices_in_use():
            page.Outlet(page.notice(f"{_passing_error(error)} The GPU still works, so no restart is needed."))
        self._copying.after_healthy_cell()

    def _stop_run_all(self, result: Any, death: Sticky) -> None:
        result.error_in_exec = error = CorruptedContext(
            f"This cell raised nothing, but the GPU failed: {death.message}"
        )
        self._shell.showtraceback((CorruptedContext, error, None))

    def _open_incident(self, death: Sticky, cell: Cell | None, error: BaseException | None) -> None:
        """The state is frozen first, and saved whatever becomes of the diagnosis."""
        doctor, autosave = self._doctor, self._doctor.config.autosave
        keep_alive(doctor.program, error)
        self.incident = incident = Incident(death, cell, self._copying.freeze(), doctor)
        self.failed_cell, doctor.has_spoken = cell, True
        try:
            with contextlib.suppress(KeyboardInterrupt):
                incident.diagnose(self._shell, self._asserts.own_assert() if death.code == ASSERT else None)
            publish(incident.report)
            self.prompt = Prompt(incident, doctor.front_end, saving=autosave)
        finally:
            if autosave:
                incident.save()
        if autosave:
            self.prompt.redraw()
        self.prompt.offer(cell and self._preparer(cell), self.restarter.restart)
        self.replays.warm_up(incident.frozen.checkpoint.graph.modules)


def _passing_error(error: BaseException) -> str:
    """What to say of a CUDA error that left the context healthy."""
    if "out of memory" in str(error):
        return "The GPU ran out of memory."
    if library := library_behind(error):
        return f"An error from {library} often means that the GPU is out of memory, so try a smaller batch."
    return "This CUDA error is not permanent."
