"""What `resume` needs to know of a failure: which cell it was, and the values that the user has given since."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from ...archive import Failure
from ...moment import Frozen, edited_by, position_in
from ...own_errors import harmless
from ...places import Cell
from ...saves import Save, Which, can_win, save_later_values, signs_of, which_is
from ..notebook import CellNow, Notebook

_MOST_OF_THE_CARD = 1 / 3  # twice that, and the activations


def failure_in(notebook: Notebook, cell: Cell, frozen: Frozen, error: BaseException | None) -> Failure:
    identity = notebook.identity
    its_id = identity.cell_id if notebook.cell_now.source.strip() == cell.source.strip() else None
    failure: Failure = {
        "name": cell.name,
        "signs": signs_of(cell.source, its_id, notebook.program.typed_cells, identity.owner.cells),
        "has_trained": frozen.has_trained,
        "position": {},
        "fills_the_card": False,
    }
    with harmless():
        frames = []
        traceback = error.__traceback__ if error else None
        while traceback:
            frames.append((traceback.tb_frame, traceback.tb_lasti))
            traceback = traceback.tb_next
        failure["position"] = position_in(frames, notebook.program)
        failure["fills_the_card"] = any(
            size > _MOST_OF_THE_CARD * torch.cuda.get_device_properties(device).total_memory
            for device, size in frozen.bytes_on_gpus().items()
        )
    return failure


class LaterValues:
    """The values that cells have assigned since the failure. The user may restart from the menu at any time."""

    def __init__(self, frozen: Frozen, failure: Failure | None) -> None:
        self._frozen = frozen
        self._program = frozen.checkpoint.graph.program
        self._signs = failure["signs"] if failure else None
        self._values: dict[str, Any] = {}
        self._before: dict[str, Any] | None = None
        self._edited: set[str] = set()
        self._written_beside: Path | None = None

    def before_cell(self, cell: CellNow, python: str) -> None:
        """What the failed cell assigns does not count, since that cell is to run again."""
        is_rerun = self._signs and which_is(cell.source, cell.id, self._signs) is Which.FAILED
        self._before = None if is_rerun else dict(self._program.namespace)
        self._edited = edited_by(python)

    def keep_beside(self, save: Save | None) -> None:
        """Takes in what the cell has assigned, and writes it all if the save does not have that."""
        if self._take_in():
            self._written_beside = None
        if save and save.path != self._written_beside:
            self._written_beside = save.path
            with harmless():
                save_later_values(save, self._frozen, self._values)

    def _take_in(self) -> bool:
        """Returns whether anything has changed."""
        before, self._before = self._before, None
        if before is None:
            return False
        namespace = self._program.namespace
        assigned = [name for name in self._program.variables() if before.get(name, self) is not namespace[name]]
        outdated = self._values.keys() & {*assigned, *(before.keys() - namespace.keys())}
        for name in outdated:
            del self._values[name]
        new = {name: namespace[name] for name in assigned if can_win(namespace[name], self._program)}
        self._values |= new
        return bool(outdated or new or self._edited & self._values.keys())
