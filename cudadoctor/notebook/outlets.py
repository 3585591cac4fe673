"""Outputs that can be replaced later, and widgets that leave text behind when the kernel goes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from IPython.display import DisplayHandle

from ..render.markup import NOTHING, Markup


class Outlet:
    """An output that can be replaced later, even from a button's handler, until the page is reloaded."""

    def __init__(self, shown: Any = NOTHING) -> None:
        self._handle = DisplayHandle()
        self._handle.display(_bundle(shown), raw=True)

    def show(self, shown: Any) -> None:
        self._handle.update(_bundle(shown), raw=True)


def _bundle(shown: Any) -> dict[str, Any]:
    if isinstance(shown, Markup):
        return shown._repr_mimebundle_()
    # By hand, since widgets have no `_repr_mimebundle_` in ipywidgets 7.
    view = {"version_major": 2, "version_minor": 0, "model_id": shown.model_id}
    return {"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}


class LiveWidgets:
    """The widgets on the page. After a restart they would be dead, and after a reload an error message."""

    def __init__(self) -> None:
        self._shown: dict[Outlet, tuple[Any, Callable[[], Markup]]] = {}

    def show(self, outlet: Outlet, widget: Any, as_text: Callable[[], Markup]) -> None:
        self.remove(outlet)
        self._shown[outlet] = widget, as_text
        outlet.show(widget)

    def remove(self, outlet: Outlet, leaving: Markup = NOTHING) -> None:
        if shown := self._shown.pop(outlet, None):
            outlet.show(leaving)
            shown[0].close()  # which also reaches a page that has been reloaded

    def turn_into_text(self) -> None:
        for outlet, (_, as_text) in list(self._shown.items()):
            self.remove(outlet, leaving=as_text())
