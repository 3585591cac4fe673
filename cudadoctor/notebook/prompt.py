"""The card for a dead context, with its buttons. Nothing that the user needs lives only in a widget."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from ..replay.session import Options
from . import page
from .front_ends import FrontEnd
from .incident import Incident
from .showing import BUTTON_LAYOUT, Prepare, ReplayButton


class Prompt:
    _result: page.Outlet
    _table: page.Outlet

    def __init__(self, incident: Incident, front_end: FrontEnd, saving: bool) -> None:
        self._incident, self._front_end = incident, front_end
        self._card = page.Outlet(incident.card(front_end, saving))
        self._controls: page.Outlet | None = None

    def redraw(self) -> None:
        if self._front_end.can_update:
            self._card.show(self._incident.card(self._front_end))
        else:
            page.Outlet(self._incident.next_step(self._front_end))

    def offer(self, prepare: Prepare | None, restart: Callable[[Callable[[page.Block], Any]], None]) -> None:
        """`prepare` replays the failed cell, if that is known."""
        incident, front_end, buttons = self._incident, self._front_end, []
        # JupyterLab's own button is in the card, but the kernel never hears it, so it waits for a save.
        if front_end.relaunches and not (front_end.runs_commands and incident.saved):
            label = "Restart the kernel" if incident.saved else "Save and restart"
            buttons.append(widgets.Button(description=label, button_style="primary", layout=BUTTON_LAYOUT))
            buttons[-1].on_click(lambda _: restart(self._result.show))
        replay = prepare and ReplayButton("Replay on the CPU", prepare, Options())
        buttons += [replay.widget] if replay else []
        if buttons and front_end.has_buttons:
            self._controls = page.Outlet(widgets.HBox(buttons))
            self._result, self._table = page.Outlet(), page.Outlet()
            if replay:
                replay.place(self._result, self._table)

    def withdraw(self) -> None:
        """Ahead of a restart, after which widgets would show as errors."""
        if self._controls:
            self._controls.show(page.NOTHING)
            self._table.show(page.NOTHING)
