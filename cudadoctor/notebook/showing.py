"""Shows a replay as it runs: in the cell that asked for it, or under a button."""

from __future__ import annotations

import re
import sys
import threading
import uuid
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from IPython.display import publish_display_data

from ..replay.progress import Listener, Progress
from ..replay.session import Options
from ..report import Report
from . import cards, page
from .table import Table, has_rows

BUTTON_LAYOUT = {"width": "auto", "padding": "0 16px", "margin": "0 8px 0 0"}
_FIND_ALL, _STOP = "Find all bad samples", "Stop the replay"

Prepare = Callable[[Options, Callable[[], None]], Callable[[Listener], Report]]
"""Given the options and a way to stop it, gives a replay that is ready to run."""


def _progress_line(progress: Progress) -> page.Block:
    return page.notice(f"Replaying on the CPU. {progress}")


def _has_more(report: Report) -> bool:
    return any(finding.census and finding.census.has_more for finding in report.findings)


class InCell:
    """The replayed cell's output as it comes, between a line of progress and the card."""

    def __init__(self, can_update: bool, name_places: Callable[[Report], None]) -> None:
        self._line = page.Outlet() if can_update else None
        self._card: page.Outlet | None = None
        self._stage, self._prefix, self._name_places = "", uuid.uuid4().hex, name_places

    def progress(self, progress: Progress) -> None:
        if self._line:
            self._line.show(_progress_line(progress))
        elif progress.stage != self._stage:
            print(f"cudadoctor: {progress.stage}…")
        self._stage = progress.stage

    def output(self, event: dict[str, Any]) -> None:
        if event["event"] == "stream":
            getattr(sys, event["name"]).write(event["text"])
        else:
            transient = {"display_id": self._prefix + event["id"]} if event["id"] else None
            publish_display_data(event["data"], event["metadata"], transient=transient, update=event["update"])

    def so_far(self, report: Report) -> None:
        self._name_places(report)
        self._flush()
        if not self._line:
            print(f"cudadoctor: {report.findings[0].headline if report.findings else report.summary}")
        elif self._card:
            self._card.show(cards.so_far(report))
        else:
            self._card = page.Outlet(cards.so_far(report))

    def finish(self) -> None:
        self._flush()
        for outlet in filter(None, (self._line, self._card)):
            outlet.show(page.NOTHING)

    def _flush(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()


def show_result(report: Report, options: Options, prepare: Prepare, can_update: bool, has_buttons: bool) -> None:
    card = page.Outlet(cards.replay_card(report))
    table = page.Outlet(Table(report)) if can_update and has_rows(report) else None
    if table and has_buttons and _has_more(report):
        button = ReplayButton(_FIND_ALL, prepare, options._replace(all=True, timeout=None))
        button.place(card, table, own=page.Outlet(button.widget))


class ReplayButton:
    """Runs a replay in a thread, because an interrupt does not reach a handler everywhere, and a second click must."""

    def __init__(self, label: str, prepare: Prepare, options: Options) -> None:
        self.widget = widgets.Button(description=label, layout=BUTTON_LAYOUT)
        self.widget.on_click(self._start_or_stop)
        self._label, self._prepare, self._options = label, prepare, options
        self._is_running = self._is_stopping = False
        self._printed, self._known = "", page.NOTHING

    def place(self, card: page.Outlet, table: page.Outlet, own: page.Outlet | None = None) -> None:
        """`own` is where the button is, if it should go once there is nothing more to find."""
        self._card, self._table, self._own = card, table, own

    def progress(self, progress: Progress) -> None:
        if self._is_stopping:
            raise KeyboardInterrupt
        lines = [line for line in re.split(r"[\r\n]", self._printed) if line.strip()][-3:]
        printed = page.code("\n".join(lines)) if lines else page.NOTHING
        self._card.show(page.stack(_progress_line(progress), printed, self._known))

    def output(self, event: dict[str, Any]) -> None:
        self._printed = (self._printed + event.get("text", ""))[-1000:]

    def so_far(self, report: Report) -> None:
        self._known = cards.so_far(report)

    def _stop(self) -> None:
        self._is_stopping = True

    def _start_or_stop(self, _: Any) -> None:
        if self._is_running:
            self._stop()
            return
        self._is_stopping, self._printed, self._known = False, "", page.NOTHING
        self._table.show(page.NOTHING)
        self.progress(Progress())
        try:
            run = self._prepare(self._options, self._stop)
        except Exception as error:
            self._complain(error)
            return
        self._is_running, self.widget.description = True, _STOP
        threading.Thread(target=self._replay, args=(run,), name="cudadoctor", daemon=True).start()

    def _replay(self, run: Callable[[Listener], Report]) -> None:
        try:
            report = run(self)
            self._card.show(cards.replay_card(report))
            if _has_more(report):
                self._label, self._options = _FIND_ALL, self._options._replace(all=True)
            elif self._own and report.findings:
                self._own.show(page.NOTHING)
            if has_rows(report):
                self._table.show(Table(report))
        except Exception as error:
            self._complain(error)
        finally:
            self._is_running, self.widget.description = False, self._label

    def _complain(self, error: Exception) -> None:
        self._card.show(page.notice(f"The replay could not run: {error}", page.UNSURE))
