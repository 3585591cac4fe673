"""Watches one process of the command. Whatever goes wrong here, the user's code goes on as it would have."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

from ...device import sightings
from ...device.diagnosis import diagnose, report_of
from ...device.guard import Guard
from ...device.pinned import make_freeing_safe
from ...device.probe import has_failed_within, probe
from ...device.ranks import own_rank, world_size
from ...device.recorder import Recorder
from ...device.startup import when_cuda_starts
from ...program import Program, stack
from ...remarks import Topic
from ...render.wording import Teller
from ...report import Report
from ...rules.sites import traceback_frames
from .mailbox import Fault, Mailbox

_SECONDS_AT_EXIT = 2


def start() -> None:
    """Starts watching this process. Call it once torch is imported. Nothing happens until the process uses CUDA."""
    if mailbox := Mailbox.inherited():
        Watcher(mailbox)


class Watcher:
    """Posts the first bad value or dead context of this process."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._lock = mailbox, threading.RLock()
        self._is_looking = self._has_posted = False
        self._recorder = Recorder(Program.main())
        self._recorder.switch(on=True)
        _PostingGuard(self).switch(on=not mailbox.uses_recorder)
        when_cuda_starts(self._begin)

    def _begin(self) -> None:
        make_freeing_safe()
        sightings.listen(lambda: self._look(_running_frames()))
        atexit.register(self._at_exit)
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)  # a forked process skips `atexit`
        with contextlib.suppress(OSError):  # the command has ended, and left this process behind
            self._mailbox.post_use_of_cuda(own_rank())

    def on_bad_value(self, report: Report) -> None:
        with self._lock, _harmless():
            if self._has_posted:
                return
            fault = self._post(report, time.time())
            if self._mailbox.weights_folder:
                from .weights import save_once

                with save_once(self._mailbox, _running_frames(), fault) as remarks:
                    Teller(report).note(*remarks)
                    self._post(report, fault.time)

    def _at_exit(self) -> None:
        """Looks for a fault that nothing has noticed.

        The wait is short, since work that waits for a rank which has gone never ends.
        """
        if not self._has_posted and has_failed_within(_SECONDS_AT_EXIT):
            self._look([frame for frame, _ in traceback_frames(getattr(sys, "last_traceback", None))])

    def _look(self, frames: list[FrameType]) -> None:
        with self._lock, _harmless():
            if self._has_posted or self._is_looking:  # the probe's own errors come here too
                return
            self._is_looking, seen_at = True, time.time()
            try:
                if death := probe():
                    report = report_of(death)
                    self._post(report, seen_at)  # NCCL may abort the process before the diagnosis is ready
                    diagnose(report, death, self._recorder, frames=frames)
                    if self._mailbox.weights_folder:
                        Teller(report).note(Topic.WEIGHTS_ARE_GONE())
                    self._post(report, seen_at)
            finally:
                self._is_looking = False

    def _post(self, report: Report, seen_at: float) -> Fault:
        self._has_posted = True
        self._mailbox.post_fault(fault := Fault(seen_at, own_rank(), world_size(), report.to_dict()))
        return fault


class _PostingGuard(Guard):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__(Program.main())
        self._watcher = watcher

    def explain(self, report: Report) -> str:
        self._watcher.on_bad_value(report)
        return f"{report.findings[0].headline}. cudadoctor says more when the command has ended."


def _running_frames() -> list[FrameType]:
    """The frames, innermost first. An autograd thread has only ours, so the main thread's follow."""
    own, main = sys._getframe(1), threading.main_thread()
    is_main = threading.current_thread() is main
    return [*stack(own), *([] if is_main else stack(sys._current_frames().get(main.ident or 0)))]


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"cudadoctor: process {os.getpid()} could not report its GPU error: {error!r}", file=sys.stderr)
