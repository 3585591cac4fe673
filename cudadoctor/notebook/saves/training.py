"""Counts each optimizer step, and takes a checkpoint at a step's boundary when one is due."""

from __future__ import annotations

from typing import Any

import torch

from ...device.hooks import must_stand_aside
from ...device.probe import probe
from ...device.training import graphs, optimizers
from ...device.training.boundaries import Boundaries
from ...own_errors import hide
from ...render import markup
from ..outlets import Outlet
from .copying import Copying


class Training:
    """A listener to every optimizer and CUDA graph. Neither a fault of ours nor the GPU's comes out of it."""

    def __init__(self, copying: Copying) -> None:
        self._copying = copying
        self._boundaries = Boundaries(self._take_checkpoint)
        self._has_complained = False

    def switch(self, on: bool) -> None:
        optimizers.listen(self, on)
        graphs.listen(self._copying.note_graph_replay if on else None)
        if not on:
            self.end_cell()

    def end_cell(self) -> None:
        self._boundaries.reset()

    def before_step(self, optimizer: Any) -> None:
        self._boundaries.before_step(optimizer)
        try:
            progress = self._copying.progress
            if progress and progress.roster.wants_a_look(optimizer) and _can_work():
                progress.note_first_step(optimizer)
        except Exception as error:
            self._give_up(error)

    def after_step(self, optimizer: Any) -> None:
        try:
            self._boundaries.after_step(optimizer)
            progress = self._copying.progress
            if self._copying.steps.count(optimizer) and progress:
                progress.roster.after_step(optimizer)
                if progress.is_due:
                    self._boundaries.wait_for_next(optimizer)
                    if not progress.pace.least:  # this step may be the last, and every step is to be kept
                        self._take_checkpoint(optimizer, is_mid_step=True)
        except Exception as error:
            self._give_up(error)

    def take_checkpoint_now(self, optimizer: Any) -> None:
        try:
            if _can_work():
                self._copying.take_checkpoint_now(optimizer, is_healthy=lambda: not probe())
        except Exception as error:
            self._give_up(error)

    def _take_checkpoint(self, optimizer: Any, is_mid_step: bool = False) -> None:
        try:
            if _can_work():
                self._copying.inside_cell(optimizer, lambda: not probe(), is_mid_step=is_mid_step)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._copying.give_up_on_this_cell()
        self._boundaries.reset()
        if not (self._has_complained or probe()):
            hide(error)
            self._has_complained = True
            text = f"Could not copy your weights during this cell ({error!r}). Your training was not affected."
            Outlet(markup.notice(text, markup.UNSURE))


def _can_work() -> bool:
    return torch.cuda.is_initialized() and not must_stand_aside() and not probe()
