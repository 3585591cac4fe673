"""Runs the notebook's replays, one at a time, in a worker that is kept ready once the context is dead."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ..advice import witnesses
from ..replay.process import Workers
from ..replay.progress import Listener
from ..replay.session import Request, Session
from ..report import Report, publish
from .notebook import Notebook


class Replays:
    """Owns the notebook's worker."""

    def __init__(self, notebook: Notebook) -> None:
        self._notebook, self._workers = notebook, Workers()
        self._busy = threading.Lock()
        self._stop_running: Callable[[], None] = lambda: None

    def warm_up(self, names: set[str]) -> None:
        namespace = self._notebook.program.namespace
        self._workers.warm_up(names | {type(namespace[name]).__module__ for name in witnesses(namespace)})

    def dismiss_worker(self) -> None:
        """Ends the worker. A healthy notebook has no idle worker."""
        self._workers.stop()

    def prepare(
        self, make_request: Callable[[], Request], stop: Callable[[], None], *, is_healthy: bool
    ) -> Callable[[Listener], Report]:
        """Reads the variables, and gives the rest of the replay, which must be called once, from any thread.

        `stop` is called if another replay needs the worker.
        """
        self._stop_running()
        self._busy.acquire()
        self._stop_running = stop
        try:
            self._workers.warm_up(())  # it imports torch while the state is copied
            session = Session(self._workers, make_request())
        except BaseException:
            self._release(is_healthy)
            raise

        def run(listener: Listener) -> Report:
            try:
                report = session.run(listener)
            finally:
                self._release(is_healthy)
            publish(report)
            return report

        return run

    def _release(self, is_healthy: bool) -> None:
        if is_healthy:
            self.dismiss_worker()
        if is_healthy and not self._notebook.config.snapshots:
            self._notebook.copying.checkpoints.forget()
        self._stop_running = lambda: None
        self._busy.release()
