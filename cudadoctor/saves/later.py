"""The values that the user assigns after the failure. They go in a small file beside the save, as each cell ends."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..archive.writer import Writer
from ..libraries import OPTIMIZER, SCALER
from ..machine import scratch
from ..moment.frozen import Frozen
from ..moment.graph import Graph
from ..moment.state import State
from ..moment.survey import FEW
from ..objects.referents import reachable
from ..program import Program
from .save import Save
from .saving import write_moment

_TRAINED = frozenset({"torch.nn.Parameter", OPTIMIZER, SCALER})


def can_win(value: Any, program: Program) -> bool:
    """Whether a value from after the failure may replace the saved one. A model built then has no training."""
    return all(_TRAINED.isdisjoint(kind.lineage) for _, kind in reachable([value], program, FEW))


def save_later_values(save: Save, frozen: Frozen, values: dict[str, Any]) -> None:
    """Writes these values in the place of any earlier ones. If that fails, there are none."""
    save.later_path.unlink(missing_ok=True)
    if values:
        checkpoint = dataclasses.replace(frozen.checkpoint, graph=Graph(frozen.checkpoint.graph.program))
        state = State(checkpoint, values)
        state.add(touched=values)
        with scratch.replacing(save.later_path) as file:
            writer = Writer(file)
            writer.finish(write_moment(writer, state))
