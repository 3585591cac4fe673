"""Watches every cell: a snapshot before it, and a probe after it."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from IPython.core.error import InputRejected
from IPython.core.interactiveshell import InteractiveShell

from ..device.guard import GUARD
from ..device.pinned import make_freeing_safe
from ..device.probe import ASSERT, Sticky, devices_in_use, is_cuda_error, library_behind, probe
from ..device.recorder import RECORDER
from ..device.startup import when_cuda_starts
from ..report import publish
from ..rules.sites import stack
from ..snapshot import scratch
from ..snapshot.capture import Snapshot, refresh
from ..snapshot.frozen import Frozen, keep_alive
from ..snapshot.mirror import Mirror
from ..snapshot.reach import ALL, Reach
from ..snapshot.store import Store
from . import cells, front_ends, keeping, page
from .cells import Cell
from .config import CudaDoctor
from .folding import AssertFilter
from .incident import Incident
from .prompt import Prompt
from .replays import Replays
from .restart import restart

_log = logging.getLogger("cudadoctor")


class CorruptedContext(RuntimeError):
    """Stops Run All at a cell that killed the context without raising anything."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class _Running(NamedTuple):
    reach: Reach
    snapshot: Snapshot | None = None


class Doctor:
    def __init__(self, shell: Any) -> None:
        self.shell, self.config, self.mirror = shell, CudaDoctor(parent=shell), Mirror()
        self.replays = Replays(shell, self.config, self.mirror)
        self.incident: Incident | None = None
        self.prompt: Prompt | None = None
        self.failed_cell: Cell | None = None
        self.has_spoken = False
        """Whether this cell has shown something of ours, so that it needs no reminder."""
        self._asserts, self._running = AssertFilter(), _Running(ALL)
        self._is_attached = self._is_guarding = False
        self._complaints: set[str] = set()
        self.config.observe(lambda _: self.apply_switches(), ["recorder", "guard"])
        RECORDER.notify = GUARD.notify = lambda text: page.Outlet(page.notice(text, page.UNSURE))
        GUARD.annotate = lambda report: cells.name_places(shell, report)
        when_cuda_starts(make_freeing_safe)
        atexit.register(self._release, os.getpid())

    @property
    def front_end(self) -> front_ends.FrontEnd:
        return front_ends.detect(self.shell)

    @property
    def store(self) -> Store:
        return Store(self.config.state_path(), front_ends.notebook_key(self.shell))

    def attach(self) -> None:
        if self._is_attached:
            return
        self._is_attached, self._running = True, _Running(ALL)
        self.shell.configurables.append(self.config)
        self.shell.events.register("pre_run_cell", self._before)
        self.shell.events.register("post_run_cell", self._after)
        with self._harmless("tidy up"):
            scratch.sweep()
            self.store.sweep()
        with self._harmless("check the GPU"):
            if not self.incident and (death := probe()):
                self._open_incident(death, cells.last_to_raise_cuda_error(self.shell), getattr(sys, "last_value", None))
            elif not self.incident and self.store.is_waiting:
                page.Outlet(keeping.waiting(self.store))
        with self._harmless("start the recorder"):
            self.apply_switches()

    def detach(self) -> None:
        self._is_attached, self._running = False, _Running(ALL)
        self.shell.configurables.remove(self.config)
        self.shell.events.unregister("pre_run_cell", self._before)
        self.shell.events.unregister("post_run_cell", self._after)
        self._asserts.stop()
        self.apply_switches()
        self.replays.dismiss_worker()
        if not self.incident:  # after a failure these copies are all that is left of the tensors
            self.mirror.close()

    def apply_switches(self) -> None:
        RECORDER.switch(self._is_attached and self.config.recorder)
        guarding = self._is_attached and self.config.guard
        if guarding != self._is_guarding:
            (GUARD.hold if guarding else GUARD.release)()
            self._is_guarding = guarding

    def _release(self, owner: int) -> None:
        if os.getpid() == owner:  # and not a forked child
            self.replays.dismiss_worker()
            self.mirror.close()

    @contextlib.contextmanager
    def _harmless(self, task: str) -> Iterator[None]:
        """No fault of ours may fail the user's cell. Each is mentioned once."""
        try:
            yield
        except Exception as error:
            _log.debug("could not %s", task, exc_info=True)
            if task not in self._complaints:
                self._complaints.add(task)
                page.Outlet(page.notice(f"Could not {task} ({error!r}). Your cell was not affected.", page.UNSURE))

    def _before(self, info: Any) -> None:
        if _cells_in_progress() > 1:
            return
        self.has_spoken, self._running = False, _Running(Reach(frozenset()))
        try:
            with self._harmless("copy your variables"):
                if hasattr(self.shell, "kernel"):
                    self._asserts.start()
                if not info.raw_cell.lstrip().startswith("%%cudacheck"):
                    self._prepare_for(cells.reach_in(self.shell, info.raw_cell))
        except KeyboardInterrupt:  # IPython would report it, and then run the cell all the same
            self.shell.ast_transformers.append(_Interruption(self.shell))

    def _prepare_for(self, reach: Reach) -> None:
        self._running = _Running(reach)
        if self.incident:
            keep_alive()
            self.incident.frozen.touched |= reach.names
        elif torch.backends.cuda.is_built():
            try:
                snapshot = Snapshot.take(reach, self.mirror, self.config.snapshot_limits(), cell_will_run=True)
                self._running = _Running(reach, snapshot)
            except RuntimeError:
                if not self.notice_earlier_failure():
                    raise

    def notice_earlier_failure(self) -> Incident | None:
        """A thread or a widget's callback can kill the context between cells."""
        if not self.incident and (death := probe()):
            self._open_incident(death, None, None)
        return self.incident

    def _after(self, result: Any) -> None:
        if _cells_in_progress() or (result and not result.info.raw_cell.strip()):
            return
        try:
            with self._harmless("check the GPU"), contextlib.suppress(KeyboardInterrupt):
                if not self.incident:
                    self._examine(result)
                elif not self.has_spoken:
                    page.Outlet(self.incident.reminder())
        finally:
            self._running = _Running(Reach(frozenset()))
            self._asserts.stop()

    def _examine(self, result: Any) -> None:
        error = result and result.error_in_exec
        cell = result and cells.numbered(self.shell, result.info.raw_cell)
        if death := probe():
            if result and result.success:
                self._stop_run_all(result, death)
            self._open_incident(death, cell, error)
            return
        RECORDER.forget()
        if error and not self.has_spoken:
            self.failed_cell = cell
        if is_cuda_error(error) and devices_in_use():
            page.Outlet(page.notice(f"{_passing_error(error)} The GPU still works, so no restart is needed."))
        reach, self._running = self._running.reach, _Running(Reach(frozenset()))
        self.copy_tensors(reach)

    def copy_tensors(self, reach: Reach) -> None:
        if devices_in_use():
            refresh(reach, self.mirror, self.config.snapshot_limits())

    def _stop_run_all(self, result: Any, death: Sticky) -> None:
        result.error_in_exec = error = CorruptedContext(
            f"This cell raised nothing, but the GPU failed: {death.message}"
        )
        self.shell.showtraceback((CorruptedContext, error, None))

    def _open_incident(self, death: Sticky, cell: Cell | None, error: BaseException | None) -> None:
        keep_alive(error)
        snapshot, self.has_spoken = self._running.snapshot, True
        frozen = Frozen(snapshot, self.mirror)
        assert_line = self._asserts.own_assert() if death.code == ASSERT else None
        self.incident = incident = Incident(self.shell, death, cell, frozen, assert_line)
        self.failed_cell = cell
        publish(incident.report)
        self.prompt = Prompt(incident, self.front_end, saving=self.config.autosave)
        if self.config.autosave:
            incident.save(self.store)
            self.prompt.redraw()
        self.prompt.offer(self.replays, lambda show: restart(self, show))
        self.replays.warm_up(snapshot.modules if snapshot else set())


def _passing_error(error: BaseException) -> str:
    """What to say of a CUDA error that left the context healthy."""
    if "out of memory" in str(error):
        return "The GPU ran out of memory."
    if library := library_behind(error):
        return f"An error from {library} often means that the GPU is out of memory, so try a smaller batch."
    return "This CUDA error is not permanent."


def _cells_in_progress() -> int:
    """A magic such as `%%capture` runs a cell within a cell, and only the outer one counts."""
    return sum(frame.f_code is InteractiveShell.run_cell_async.__code__ for frame in stack(sys._getframe()))


class _Interruption:
    """An AST transformer that rejects one cell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def visit(self, _: Any) -> NoReturn:
        self._shell.ast_transformers.remove(self)
        raise InputRejected("Interrupted before the cell started.")
