"""The table of bad elements: a widget that sorts and pages a pandas frame."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from ...render import cards, markup
from ...render.cards import PAGE_ROWS
from ...report import Finding, Report

if TYPE_CHECKING:
    import pandas


def tabled_finding(report: Report) -> Finding | None:
    return next((finding for finding in report.findings if finding.has_table), None)


class Table(widgets.VBox):
    """The bad values of a report, a page at a time."""

    def __init__(self, report: Report) -> None:
        self._finding = next(finding for finding in report.findings if finding.elements)
        self._all_rows = self._finding.rows
        self._frame: pandas.DataFrame = report.to_frame()
        self._start = 0
        small = {"width": "auto", "flex": "none"}
        self._rows, self._counter = widgets.HTML(), widgets.Label()
        columns = [name for name in self._frame.columns if name != "valid"]
        self._column = widgets.Dropdown(options=[(f"Sort by {name}", name) for name in columns], layout=small)
        self._descending = widgets.ToggleButton(description="Descending", layout=small)
        self._back = widgets.Button(description="Previous", layout=small)
        self._forward = widgets.Button(description="Next", layout=small)
        for control in (self._column, self._descending):
            control.observe(self._sort, "value")
        self._back.on_click(lambda _: self._turn_to(self._start - PAGE_ROWS))
        self._forward.on_click(lambda _: self._turn_to(self._start + PAGE_ROWS))

        controls = [self._column, self._descending] if len(self._frame) > 1 else []
        controls += [self._back, self._forward] if len(self._frame) > PAGE_ROWS else []
        controls += [self._counter] if self._finding.row_count != 1 else []
        super().__init__([self._rows, widgets.HBox(controls, layout={"flex_flow": "row wrap"})])
        self.add_class("cudadoctor-table")
        self.add_class("cudadoctor-widget")
        self._turn_to(0)

    def _sort(self, _: Any) -> None:
        rows, ascending = self._frame.sort_index(), not self._descending.value
        if self._column.value in ("position", "variable"):  # row-major, where text would put [10] before [2]
            self._frame = rows.sort_index(ascending=ascending)
        else:
            key = _natural_order if self._column.value == "sample" else None
            self._frame = rows.sort_values(self._column.value, ascending=ascending, kind="stable", key=key)
        self._turn_to(0)

    def _turn_to(self, start: int) -> None:
        kept, total = len(self._frame), self._frame.attrs["count"]
        self._start = start if 0 <= start < kept else self._start  # clicks can outrun the disabling
        end = min(self._start + PAGE_ROWS, kept)
        rows = [self._all_rows[at] for at in self._frame.index[self._start : end]]
        self._rows.value = markup.box(markup.PLAIN, cards.bad_values(self._finding, rows), slim=True).html
        of = f"the first {kept:,} of {total:,}" if kept < total else f"{total:,}"
        self._counter.value = f"Rows {self._start + 1:,} to {end:,} of {of}"
        self._back.disabled, self._forward.disabled = not self._start, end == kept


def _natural_order(samples: pandas.Series) -> pandas.Series:
    return samples.map(lambda text: (len(str(text)), str(text)))
