"""The buttons under a card, and the places where their results appear."""

from __future__ import annotations

import uuid

import ipywidgets as widgets

from ...render import cards, markup, tables
from ...render.markup import NOTHING, Markup
from ...report import Report
from ..notebook import Notebook
from ..outlets import Outlet
from .table import Table

# The kernel never hears of a restart from JupyterLab's own menu, so the page must hide what that leaves: widgets
# that are no longer connected, and once the notebook is opened again, an error in the place of each. The first rows
# then stand in for the table.
_HIDE_THE_DEAD = (
    "<style>.jp-OutputArea:has(.cudadoctor) :is(.cudadoctor-widget.jupyter-widgets-disconnected,"
    ".jp-OutputArea-output.jupyter-widgets:not(:has(*))){display:none}"
    ".jp-OutputArea:has(.cudadoctor-widget.jupyter-widgets-disconnected) .cudadoctor-output{display:block}</style>"
)
# Notebook 7 puts a long output in a low box that scrolls, where the card would be out of sight.
_MAKE_ROOM = "<style>.jp-CodeCell.jp-mod-outputsScrolled .jp-Cell-outputArea:has(.cudadoctor){max-height:none}</style>"


class Panel:
    """Buttons, with a result and its table. The result and the first rows are plain outputs, which outlive the kernel.

    Where the page may not let us replace those, as after a reload, they also go inside the buttons' widget.
    """

    def __init__(self, notebook: Notebook, controls: list[widgets.Widget], card: Markup = NOTHING) -> None:
        """The controls stand below the `card`, if there is one already, and otherwise above what they will show."""
        self._notebook, self._first_page = notebook, notebook.page
        self.front_end = notebook.front_end
        self._needs_copies = False
        self._name, self._message = f"cudadoctor-{uuid.uuid4().hex}", NOTHING
        self._said, self._result_copy, self._table_copy = widgets.HTML(), widgets.HTML(), widgets.VBox()
        box = widgets.VBox([*controls, self._said, self._result_copy, self._table_copy])
        box.add_class("cudadoctor-widget")
        above = Outlet() if controls and not card.html else None
        self._result = Outlet(self._named(card, "result"))
        self._first_rows, self._table = Outlet(), Outlet()
        if controls:
            notebook.widgets.show(above or Outlet(), box, as_text=lambda: self._message)

    def note_click(self) -> None:
        self._needs_copies |= self._notebook.page != self._first_page or not self.front_end.hears_threads

    def say(self, message: Markup) -> None:
        """Shows a message just below the buttons."""
        self._message, self._said.value = message, message.html

    def show(self, result: Markup) -> None:
        self._result.show(self._named(result, "result"))
        if self._needs_copies:
            self._result_copy.value = f"<style>{self._hiding('result')}</style>{result.html}"

    def show_table(self, report: Report | None) -> None:
        self._notebook.widgets.remove(self._table)
        self._table_copy.children = []
        rows = cards.first_rows(report, self._notebook.findings.is_kept(report)) if report else NOTHING
        self._first_rows.show(self._named(rows, "rows"))
        if not (report and tables.has_rows(report)):
            return
        table = Table(report, self._hiding("rows"))
        if self._needs_copies:
            self._table_copy.children = [table]
        else:
            self._notebook.widgets.show(self._table, table, as_text=lambda: NOTHING)

    def _named(self, output: Markup, part: str) -> Markup:
        classes = f"cudadoctor-output {self._name}-{part}"
        return output._replace(html=f'{_HIDE_THE_DEAD}{_MAKE_ROOM}<div class="{classes}">{output.html}</div>')

    def _hiding(self, part: str) -> str:
        return f".{self._name}-{part}{{display:none}}"


def show_report(notebook: Notebook, report: Report, card: Markup, controls: list[widgets.Widget]) -> Panel | None:
    """Shows a card and its table. Where nobody can press a button, the table is only its first rows."""
    if notebook.front_end.has_buttons and tables.has_rows(report):
        panel = Panel(notebook, controls, card)
        panel.show_table(report)
        return panel
    Outlet(markup.join(card, cards.first_rows(report, notebook.findings.is_kept(report))))
    return None
