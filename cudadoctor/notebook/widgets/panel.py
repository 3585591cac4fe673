"""The buttons under a card, and the places where their results appear."""

from __future__ import annotations

import uuid

import ipywidgets as widgets

from ...render import cards, markup
from ...render.markup import NOTHING, Markup
from ...report import Report
from ..notebook import Notebook
from ..outlets import Outlet
from .table import Table, tabled_finding

_BUTTON = {"width": "auto", "padding": "0 16px", "margin": "0 8px 0 0"}
# The kernel never hears of a restart from JupyterLab's own menu, so the page must hide what that leaves: widgets
# that are no longer connected, and once the notebook is opened again, an error in the place of each.
_HIDE_THE_DEAD = (
    "<style>.jp-OutputArea:has(.cudadoctor) :is(.cudadoctor-widget.jupyter-widgets-disconnected,"
    ".jp-OutputArea-output.jupyter-widgets:not(:has(*))){display:none}</style>"
)


def button(label: str, style: str = "") -> widgets.Button:
    return widgets.Button(description=label, button_style=style, layout=_BUTTON)


class Panel:
    """Buttons, with a result and its table. The result is a plain output, which outlives the kernel.

    A reloaded page no longer lets us replace those, so there the result goes inside the buttons' widget.
    """

    def __init__(self, notebook: Notebook, buttons: list[widgets.Button], report: Report | None = None) -> None:
        """The buttons stand below the `report`, if there is one already, and otherwise above what they will show."""
        self._notebook, self._first_page, self._is_reloaded = notebook, notebook.page, False
        self._name, self._message = f"cudadoctor-{uuid.uuid4().hex}", NOTHING
        self._said, self._result_copy, self._table_copy = widgets.HTML(), widgets.HTML(), widgets.VBox()
        box = widgets.VBox([widgets.HBox(buttons), self._said, self._result_copy, self._table_copy])
        box.add_class("cudadoctor-widget")
        controls = Outlet() if buttons and not report else None
        self._result, self._table = Outlet(self._named(cards.replay_card(report) if report else NOTHING)), Outlet()
        self.show_table(report)
        if buttons:
            notebook.widgets.show(controls or Outlet(), box, as_text=lambda: self._message)

    def note_click(self) -> None:
        self._is_reloaded |= self._notebook.page != self._first_page

    def say(self, message: Markup) -> None:
        """Shows a message just below the buttons."""
        self._message, self._said.value = message, message.html

    def show(self, result: Markup) -> None:
        self._result.show(self._named(result))
        if self._is_reloaded:
            self._result_copy.value = f"<style>.{self._name}{{display:none}}</style>{result.html}"

    def show_table(self, report: Report | None) -> None:
        self._notebook.widgets.remove(self._table)
        self._table_copy.children = []
        if not (report and (finding := tabled_finding(report))):
            return
        if self._is_reloaded:
            self._table_copy.children = [Table(report)]
        else:
            as_text = markup.box(markup.PLAIN, cards.first_rows(finding), slim=True)
            self._notebook.widgets.show(self._table, Table(report), as_text=lambda: as_text)

    def _named(self, result: Markup) -> Markup:
        return result._replace(html=f'{_HIDE_THE_DEAD}<div class="{self._name}">{result.html}</div>')
