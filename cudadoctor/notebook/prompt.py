"""The card for a dead context, with its buttons. Nothing that the user needs lives only in a widget."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from . import cards, page
from .front_ends import FrontEnd
from .incident import Incident
from .replays import InOutlet, Replays
from .table import Table, has_rows

_REPLAY = "Replay on the CPU"


class Prompt:
    _result: page.Outlet
    _table: page.Outlet

    def __init__(self, incident: Incident, front_end: FrontEnd, saving: bool) -> None:
        self._incident, self._front_end = incident, front_end
        self._card = page.Outlet(incident.card(front_end, saving))
        self._controls: page.Outlet | None = None
        self._listener: InOutlet | None = None

    def redraw(self) -> None:
        if self._front_end.can_update:
            self._card.show(self._incident.card(self._front_end))
        else:
            page.Outlet(self._incident.next_step(self._front_end))

    def offer(self, replays: Replays, restart: Callable[[Callable[[page.Block], Any]], None]) -> None:
        incident, front_end, buttons = self._incident, self._front_end, []
        layout = {"width": "auto", "padding": "0 16px", "margin": "0 8px 0 0"}
        # JupyterLab's own button is in the card, but the kernel never hears it, so it waits for a save.
        if front_end.relaunches and not (front_end.runs_commands and incident.saved):
            label = "Restart the kernel" if incident.saved else "Save and restart"
            buttons.append(widgets.Button(description=label, button_style="primary", layout=layout))
            buttons[-1].on_click(lambda _: restart(self._result.show))
        if incident.cell:
            buttons.append(widgets.Button(description=_REPLAY, layout=layout))
            buttons[-1].on_click(lambda button: self._start_or_stop(replays, button))
        if buttons and front_end.has_buttons:
            self._controls = page.Outlet(widgets.HBox(buttons))
            self._result, self._table = page.Outlet(), page.Outlet()

    def withdraw(self) -> None:
        """Ahead of a restart, after which widgets would show as errors."""
        if self._controls:
            self._controls.show(page.NOTHING)
            self._table.show(page.NOTHING)

    def stop_replay(self) -> None:
        if self._listener:
            self._listener.stopping = True

    def _start_or_stop(self, replays: Replays, button: widgets.Button) -> None:
        if self._listener:
            self.stop_replay()
            return
        self._listener, button.description = InOutlet(self._result), "Stop the replay"
        # In a thread, because an interrupt does not reach a handler everywhere, and a second click must.
        threading.Thread(target=self._replay, args=(replays, button), name="cudadoctor", daemon=True).start()

    def _replay(self, replays: Replays, button: widgets.Button) -> None:
        assert self._incident.cell and self._listener
        try:
            self._table.show(page.NOTHING)
            report = replays.run(self._incident.cell, self._incident, self._listener, timeout=None, full=False)
            self._result.show(cards.replay_card(report))
            if has_rows(report):
                self._table.show(Table(report))
        except Exception as error:
            self._result.show(page.notice(f"The replay could not run: {error}", page.UNSURE))
        finally:
            self._listener, button.description = None, _REPLAY
