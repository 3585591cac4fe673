"""Puts the replay's protection in place, searches, and tells the parent."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import json
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NoReturn

import torch

from .... import own_errors
from ....batches import Lead
from ....report import Finding
from ...fetching import Fetched
from ...job import Job
from ..current import PASS
from ..sandbox import confinement, databases, inherited, native, network, overlay, trackers
from .search import Search

_SECONDS_TO_TELL = 0.25


def main(finding: Finding, lead: Lead, frames: Sequence[FrameType], folder: str, pipe: int, deadline: float) -> None:
    """`deadline` is when the parent stops waiting."""
    gc.disable()  # freeing what the GPU had would end the process
    faulthandler.disable()
    os.setpgid(0, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(math.ceil(deadline - time.monotonic()) + 1)  # in case the parent is killed first
    _confine(folder, pipe)

    def tell(fetched: Fetched) -> NoReturn:
        with os.fdopen(pipe, "w") as file:
            print(json.dumps(fetched), file=file)
        os._exit(0)

    # The search ends even if the dataset would catch an error, since what it then gives is not the sample.
    network.refuse_connections(lambda host, line: tell(Fetched([])), allows_downloads=False)

    def look() -> None:
        search = Search(finding, lead, frames)
        _in_a_thread(search.run, seconds=deadline - _SECONDS_TO_TELL - time.monotonic())
        tell(search.result())

    own_errors.before_raising(lambda error: tell(Fetched([], own_error="".join(traceback.format_exception(error)))))
    _in_a_thread(look)  # the parent may be in the middle of an op, and torch keeps that state for each thread


def _in_a_thread(work: Callable[[], None], seconds: float | None = None) -> None:
    def run() -> None:
        torch.set_num_threads(1)  # torch's own threads were not forked
        with own_errors.harmless():
            work()

    thread = threading.Thread(target=run)
    thread.start()
    thread.join(seconds)


def _confine(folder: str, pipe: int) -> None:
    inherited.let_go_of_open_files(spared=pipe)
    inherited.protect_shared_memory()
    nowhere = open(os.devnull, "w")  # noqa: SIM115
    for redirect in (contextlib.redirect_stdout, contextlib.redirect_stderr):
        redirect(nowhere).__enter__()
    PASS.job, PASS.send = Job(), lambda *_, **__: None
    for part in (overlay, native, databases, trackers):
        part.install()
    confinement.confine(folder, lambda command: None)
