"""Counts each optimizer step, and takes a checkpoint when one is due."""

from __future__ import annotations

from typing import Any

from ...device import graphs, optimizers
from ...device.hooks import must_stand_aside
from ...device.probe import probe
from ...own_errors import hide
from ...render import markup
from ..outlets import Outlet
from .copying import Copying


class Training:
    """A listener to every optimizer and CUDA graph."""

    def __init__(self, copying: Copying) -> None:
        self._copying = copying
        self._has_complained = False

    def switch(self, on: bool) -> None:
        optimizers.listen(self._after_step if on else None)
        graphs.listen(self._copying.note_graph_replay if on else None)

    def _after_step(self, optimizer: Any) -> None:
        try:
            if self._copying.count_step(optimizer) and not must_stand_aside() and not probe():
                self._copying.inside_cell(optimizer, is_healthy=lambda: not probe())
        except Exception as error:  # neither a fault of ours nor the GPU's may come out of the user's step
            self._copying.give_up_on_this_cell()
            if not (self._has_complained or probe()):
                hide(error)
                self._has_complained = True
                text = f"Could not copy your weights during this cell ({error!r}). Your training was not affected."
                Outlet(markup.notice(text, markup.UNSURE))
