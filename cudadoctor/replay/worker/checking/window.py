"""Turns the record and the skipping on. Both stay on for the whole pass."""

from __future__ import annotations

import math

from ....rules.sites import Site
from ..following import RECORD
from .skipping import REPEATS


class Window:
    """The whole of a pass."""

    next_look = math.inf

    def begin(self) -> None:
        RECORD.switch(on=True)
        REPEATS.switch(on=True)

    def look(self) -> None:
        pass

    def note_call(self, count: int, site: Site) -> None:
        pass

    def hold(self, is_held: bool) -> None:
        REPEATS.switch(on=True)  # a full replay may go on as a scan

    def start_for_another_pass(self) -> int | None:
        return None


WINDOW = Window()
