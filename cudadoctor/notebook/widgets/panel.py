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
# that are no longer connected, and once the notebook is opened again, an error in the place of each. The plain output
# then stands in for the widget.
_HIDE_THE_DEAD = (
    "<style>.jp-OutputArea:has(.cudadoctor) :is(.cudadoctor-widget.jupyter-widgets-disconnected,"
    ".jp-OutputArea-output.jupyter-widgets:not(:has(*))){display:none}"
    ".jp-OutputArea:has(.cudadoctor-widget.jupyter-widgets-disconnected) .cudadoctor-output{display:block}</style>"
)
# Notebook 7 puts a long output in a low box that scrolls, where the card would be out of sight.
_MAKE_ROOM = "<style>.jp-CodeCell.jp-mod-outputsScrolled .jp-Cell-outputArea:has(.cudadoctor){max-height:none}</style>"


class Panel:
    """One widget with buttons, their result and its table.

    A result goes through the widget, since VS Code and a reloaded page drop a late update of an output. A plain output
    above it keeps the card and the first rows for a saved notebook, and the widget hides what it shows itself.
    """

    def __init__(
        self, notebook: Notebook, controls: list[widgets.Widget], card: Markup = NOTHING, report: Report | None = None
    ) -> None:
        """`card` and `report` are what is known before any button is pressed."""
        self._findings = notebook.findings
        self.front_end = notebook.front_end
        self._name = f"cudadoctor-{uuid.uuid4().hex}"
        self._message = NOTHING
        self._said = widgets.HTML()
        self._result = widgets.HTML(self._hiding("rows"))
        self._table = widgets.VBox(_tables_of(report))
        box = widgets.VBox([*controls, self._said, self._result, self._table])
        box.add_class("cudadoctor-widget")
        self._lasting = Outlet(self._lasting_copy(card, report))
        notebook.widgets.show(box, as_text=lambda: self._message)

    def say(self, message: Markup) -> None:
        """Shows a message just below the buttons."""
        self._message = message
        self._said.value = message.html

    def show_progress(self, progress: Markup) -> None:
        """Shows a result that is not final, so a saved notebook does not get it."""
        self._fill(progress, None)

    def show_result(self, card: Markup, report: Report | None = None) -> None:
        self._fill(card, report)
        self._lasting.show(self._lasting_copy(card, report))

    def _fill(self, card: Markup, report: Report | None) -> None:
        self._result.value = self._hiding("card") + self._hiding("rows") + card.html
        earlier = self._table.children
        self._table.children = _tables_of(report)
        for table in earlier:
            table.close()

    def _lasting_copy(self, card: Markup, report: Report | None) -> Markup:
        rows = cards.first_rows(report, self._findings.is_kept(report)) if report else NOTHING
        both = markup.join(self._named(card, "card"), self._named(rows, "rows"))
        return both._replace(html=_HIDE_THE_DEAD + _MAKE_ROOM + both.html)

    def _named(self, output: Markup, part: str) -> Markup:
        return output._replace(html=f'<div class="cudadoctor-output {self._name}-{part}">{output.html}</div>')

    def _hiding(self, part: str) -> str:
        return f"<style>.{self._name}-{part}{{display:none}}</style>"


def _tables_of(report: Report | None) -> list[Table]:
    return [Table(report)] if report and tables.has_rows(report) else []


def show_report(notebook: Notebook, report: Report, card: Markup, controls: list[widgets.Widget]) -> Panel | None:
    """Shows a card and its table. Where nobody can press a button, the table is only its first rows."""
    if notebook.front_end.has_buttons and tables.has_rows(report):
        return Panel(notebook, controls, card, report)
    Outlet(markup.join(card, cards.first_rows(report, notebook.findings.is_kept(report))))
    return None
