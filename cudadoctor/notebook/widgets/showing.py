"""Shows a replay as it runs: in the cell that asked for it, or under a button."""

from __future__ import annotations

import re
import sys
import threading
import uuid
from typing import Any

from IPython.core.error import UsageError
from IPython.display import publish_display_data

from ...own_errors import hide
from ...remarks import Topic
from ...render import cards, markup
from ...render.markup import NOTHING, Markup
from ...replay.progress import Progress
from ...replay.session import Options
from ...report import Finding, Report
from ..notebook import Notebook
from ..outlets import Outlet
from ..replays.replay import Replay
from .controls import beside_its_command, button, row
from .panel import Panel, show_report

_FIND_ALL, _STOP = "Find all bad samples", "Stop the replay"


def _progress_line(progress: Progress) -> Markup:
    return markup.notice(f"Replaying on the CPU. {progress}")


def _command_for_more(report: Report) -> str | None:
    """The command with `--all`, if that would find more bad samples."""
    offers = (one for one in report.remarks if Topic.MORE_TO_READ.is_of(one) or Topic.SPLITS_NOT_READ.is_of(one))
    return next((one["command"] for one in offers if one["command"] and report.findings), None)


class InCell:
    """The replayed cell's output as it comes, between a line of progress and the card."""

    def __init__(self, can_update: bool) -> None:
        self._line = Outlet() if can_update else None
        self._card: Outlet | None = None
        self._last: Progress | None = None
        self._prefix = uuid.uuid4().hex

    def progress(self, progress: Progress) -> None:
        if self._line and progress != self._last:
            self._line.show(_progress_line(progress))
        elif not (self._last and self._last.stage == progress.stage):
            print(f"cudadoctor: {progress.stage}…")
        self._last = progress

    def output(self, event: dict[str, Any]) -> None:
        if event["event"] == "stream":
            getattr(sys, event["name"]).write(event["text"])
        else:
            transient = {"display_id": self._prefix + event["id"]} if event["id"] else None
            publish_display_data(event["data"], event["metadata"], transient=transient, update=event["update"])

    def so_far(self, report: Report) -> None:
        self._flush()
        if not self._line:
            print(f"cudadoctor: {report.findings[0].headline if report.findings else report.summary}")
        elif self._card:
            self._card.show(cards.so_far(report))
        else:
            self._card = Outlet(cards.so_far(report))

    def finish(self) -> None:
        self._flush()
        for outlet in filter(None, (self._line, self._card)):
            outlet.show(markup.NOTHING)

    def _flush(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()


def replay_in_cell(notebook: Notebook, replay: Replay, options: Options) -> None:
    front_end = notebook.front_end
    listener = InCell(front_end.can_update)
    try:
        listener.progress(Progress())
        replay.prepare(options)
        report = replay.run(listener)
    except OSError as error:
        raise UsageError(f"The replay could not start: {error}. Your kernel was not affected.") from None
    finally:
        listener.finish()
    command = _command_for_more(report) if front_end.has_buttons else None
    for_all = options._replace(all=True, data_only=False, timeout=None)
    find_all = ReplayButton(_FIND_ALL, command, replay, for_all) if command else None
    panel = show_report(notebook, report, cards.report_card(report), [find_all.control] if find_all else [])
    if panel and find_all:
        find_all.place(panel)


class ReplayButton:
    """A button that starts a replay, and one that stops it.

    The replay runs in a thread, because an interrupt does not reach a button's handler everywhere. Colab would show
    nothing of that, so there it runs in the handler, and an interrupt stops it.
    """

    def __init__(self, label: str, command: str, replay: Replay, options: Options) -> None:
        self._start_button, self._stop_button = button(label), button(_STOP)
        self._start_button.on_click(self._start)
        self._stop_button.on_click(lambda _: self._stop())
        self.control = row()
        self._offer(label, command)
        self._replay = replay
        self._options = options
        self._printed, self._known, self._shown = "", NOTHING, NOTHING
        self._set_running(is_running=False)

    def place(self, panel: Panel, above: Finding | None = None) -> None:
        """`above` is the finding on the card under which the panel stands."""
        self._above = above
        self._panel = panel

    def progress(self, progress: Progress) -> None:
        if self._is_stopping:
            raise KeyboardInterrupt
        lines = [line for line in re.split(r"[\r\n]", self._printed) if line.strip()][-3:]
        printed = markup.code("\n".join(lines)) if lines else NOTHING
        if (shown := markup.join(_progress_line(progress), printed, self._known)) != self._shown:
            self._shown = shown
            self._panel.show_progress(shown)

    def output(self, event: dict[str, Any]) -> None:
        self._printed = (self._printed + event.get("text", ""))[-1000:]

    def so_far(self, report: Report) -> None:
        self._known = cards.so_far(report)

    def _offer(self, label: str, command: str) -> None:
        self._start_button.description = label
        self.control.children = beside_its_command(command, self._start_button, self._stop_button).children

    def _set_running(self, is_running: bool) -> None:
        self._is_running, self._is_stopping = is_running, False
        self._start_button.disabled = is_running
        self._stop_button.layout.display = None if is_running and self._panel.front_end.hears_threads else "none"

    def _stop(self) -> None:
        self._is_stopping = self._is_running

    def _start(self, _: Any) -> None:
        if self._is_running:  # a double click outruns the disabling
            return
        self._set_running(is_running=True)
        self._printed, self._known, self._shown = "", NOTHING, NOTHING
        self.progress(Progress())
        try:
            self._replay.prepare(self._options, self._stop)
        except (Exception, KeyboardInterrupt) as error:
            self._set_running(is_running=False)
            self._complain(error)
            return
        if self._panel.front_end.hears_threads:
            threading.Thread(target=self._run, name="cudadoctor", daemon=True).start()
        else:
            self._run()

    def _run(self) -> None:
        try:
            report = self._replay.run(self)
            self._panel.show_result(cards.report_card(report, above=self._above), report)
            if command := _command_for_more(report):
                self._options = self._options._replace(all=True)
                self._offer(_FIND_ALL, command)
            elif self._options.all and report.findings:
                self.control.layout.display = "none"  # there is nothing more to find
        except Exception as error:
            self._complain(error)
        finally:
            self._set_running(is_running=False)

    def _complain(self, error: BaseException) -> None:
        why = "you interrupted it" if isinstance(error, KeyboardInterrupt) else error
        self._panel.show_result(markup.notice(f"The replay could not run: {why}", markup.UNSURE))
        hide(error)
