"""Counts each optimizer step, and takes a checkpoint when one is due."""

from __future__ import annotations

import math
import time
from typing import Any

from ..device import optimizers
from ..device.hooks import must_stand_aside
from ..device.probe import probe
from ..moment import InsideCell
from ..own_errors import hide
from ..render import markup
from .config import CudaDoctor
from .copying import Copying
from .outlets import Outlet


class Training:
    """Listens to every optimizer."""

    def __init__(self, copying: Copying, config: CudaDoctor) -> None:
        self._copying, self._config, self._count = copying, config, copying.checkpoints.steps.count
        self._has_complained = False

    def switch(self, on: bool) -> None:
        optimizers.listen(self._after_step if on else None)

    def _after_step(self, optimizer: Any) -> None:
        progress = self._copying.progress
        try:
            if self._count(optimizer) and progress and time.monotonic() >= progress.pace.due:
                self._attempt(progress, optimizer)
        except Exception as error:  # neither a fault of ours nor the GPU's may come out of the user's step
            if progress:
                progress.pace.due = math.inf
            if not (self._has_complained or probe()):
                hide(error)
                self._has_complained = True
                text = f"Could not copy your weights during this cell ({error!r}). Your training was not affected."
                Outlet(markup.notice(text, markup.UNSURE))

    def _attempt(self, progress: InsideCell, optimizer: Any) -> None:
        if progress.is_in_its_thread and not must_stand_aside() and not probe():
            progress.attempt(optimizer, self._config.snapshot_limits(patient=True), is_healthy=lambda: not probe())
            self._copying.warn_once(progress.why_unprotected)
