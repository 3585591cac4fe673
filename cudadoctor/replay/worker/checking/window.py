"""When the record is on. It would slow a long scan, so it covers only the start, and the batches near a fault."""

from __future__ import annotations

import math

from ....masking import masked
from ....rules.sites import Site
from ..current import PASS
from ..following import RECORD
from ..loaders import RECENT
from ..surveying import SURVEY
from .skipping import REPEATS

_FIRST_BATCHES = 3
_OPERATIONS = 10_000
_OPERATIONS_WHEN_ASKED = 200_000
_CALLS_AHEAD = 5  # a loader may fetch ahead, and three batches are remembered


class Window:
    """Switches the record, by how far the pass has got."""

    def __init__(self) -> None:
        self.next_look: float = math.inf
        """The count of operations from which `look` must be called."""
        self._open_since: int | None = None
        self._is_held = False

    def begin(self) -> None:
        self._open(0)
        self.next_look = 0

    def look(self) -> None:
        asked = PASS.job.record_from
        if asked is not None and PASS.operations >= asked:
            self._stay_open()
        elif max(PASS.batches, PASS.steps) > _FIRST_BATCHES or PASS.operations > self._longest_start:
            self._open_since = None
            self._switch()
            self.next_look = math.inf if asked is None else asked

    def note_call(self, count: int, site: Site) -> None:
        """Opens it shortly before the call at which the GPU failed, which saves a second pass."""
        expected = PASS.job.expected_call
        if expected and count == max(expected.number - _CALLS_AHEAD, 1) and masked(site.line or "") == expected.line:
            self._stay_open()

    def hold(self, is_held: bool) -> None:
        """Has it on for a step that may fail. Once the pass is past its fault, nothing else does."""
        was_on = RECORD.is_on
        self._is_held = is_held
        if SURVEY.is_past_a_fault:
            self._open_since, self.next_look = None, math.inf
        if was_on != (is_held or self._open_since is not None):
            self._switch()

    def _stay_open(self) -> None:
        if self._open_since is None:
            self._open(PASS.operations)
        self.next_look = math.inf

    def start_for_another_pass(self) -> int | None:
        """The operation from which another pass should record, unless this one has recorded enough for a fault now."""
        needed = RECENT[0].operations if RECENT else PASS.operations
        if (
            self._is_held
            or PASS.job.record_from is not None
            or (self._open_since is not None and self._open_since <= needed)
        ):
            return None
        return max(needed - (_OPERATIONS // 10 if RECENT else _OPERATIONS), 0)

    @property
    def _longest_start(self) -> int:
        return _OPERATIONS if PASS.job.record_from is None else _OPERATIONS_WHEN_ASKED

    def _open(self, operations: int) -> None:
        self._open_since = operations
        self._switch()

    def _switch(self) -> None:
        is_on = self._is_held or self._open_since is not None
        RECORD.switch(on=is_on)
        REPEATS.switch(on=not is_on)


WINDOW = Window()
