"""What the caller asks of the worker, as JSON data."""

from __future__ import annotations

import enum
import os
import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..places import Cell
from .commands import Command

SCAN, FULL, TRACE = "scan", "full", "trace"
CELLS, SCRIPTS = "cells", "scripts"
"""What a worker runs. For scripts it does not import IPython, which libraries would take for a notebook."""


class Reads(str, enum.Enum):
    """How much of the data a replay reads."""

    ONE = "one"
    """The batches that the code takes, and after a fault the dataset that it came from."""
    ALL = "all"
    DATA_ONLY = "data only"
    """All of it, with as few of the code's steps as that takes."""


class ExpectedCall(NamedTuple):
    """The call at which the GPU failed: its line, and which of that line's calls it was."""

    line: str
    number: int


class Shortcut(NamedTuple):
    """The batch at which the GPU failed."""

    samples: int
    """The length of its dataset."""
    indices: list[int]
    number: int
    epoch: int | None
    passed: list[int]
    """The numbers of batches of the other loaders that the GPU had gone through to their end."""


@dataclass
class Job:
    """One pass. It runs either `cells` or `script`. With no `archive` it starts from nothing."""

    cells: list[Cell] = field(default_factory=list)
    script: Command | None = None
    gpus: list[dict[str, Any]] = field(default_factory=list)
    checks_devices: bool = True
    network: bool = False
    """Whether the code may open connections."""
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))

    # For a start from saved variables.
    archive: str | None = None
    history: list[str] = field(default_factory=list)
    """The cells whose effects are in the archive, each at its number. Advice reads them."""
    typed_history: list[str] = field(default_factory=list)
    kernel_names: list[str] = field(default_factory=list)
    """All the notebook's variables."""
    is_rerun: bool = False
    """Whether the notebook has run this very cell, from the same variables."""
    expected_call: ExpectedCall | None = None
    shortcut: Shortcut | None = None
    """If given, each loop over such a dataset starts with this batch, and all loops are cut short."""
    absent: list[str] = field(default_factory=list)
    """The notebook's variables that the archive does not hold."""
    modules: list[str] = field(default_factory=list)
    """Libraries to import ahead of time."""
    edited_modules: list[str] = field(default_factory=list)
    """The user's modules whose files decide their values."""

    # For a start from nothing.
    folder: str | None = None
    path: list[str] | None = None
    """Its `sys.path`, if not that of a new Python."""
    seed: int = field(default_factory=lambda: secrets.randbits(32))
    """For code that sets none, so that every pass sees the same data."""
    went_on_after_errors: bool = False
    """Whether these cells are a kernel's history, in which an error ends only its own cell."""
    failed_cells: list[str] = field(default_factory=list)
    """The names of those that are known to have raised there."""

    # For one pass.
    scratch: str = ""
    method: str = FULL
    skips_modules: bool = True
    """Whether a scan may skip the calls that it has traced."""
    opposite: bool = False
    """Read each placeholder as far as possible from how the first pass read it."""
    ends_at_nan_loss: bool = False
    record_from: int | None = None
    """The operation from which to record, since an earlier pass has found a fault soon after it."""
    can_scan: bool = True
    """False once a scan has needed the model's values."""
    copied_databases: list[str] = field(default_factory=list)

    # For reading the data.
    reads: Reads = Reads.ONE
    census_seconds: float | None = None
    """None lets the census finish, and lifts the cap on its rows."""
    is_rereading: bool = False
    """Whether an earlier pass has given the result, and this one is for the data that it left."""
    knows_a_fault: bool = False
    """Whether that result is a fault, so that this pass goes on past every one."""
    detours: dict[str, list[list[int]]] = field(default_factory=dict)
    """For a loop that ends too soon, the indices of the batches that it is to get first."""
    whole_loops: list[str] = field(default_factory=list)
    """The places of the loops that must get every batch."""

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Job:
        cells = [Cell(*cell) for cell in data["cells"]]
        script = data["script"] and Command(*data["script"])
        expected_call = data["expected_call"] and ExpectedCall(*data["expected_call"])
        shortcut = data["shortcut"] and Shortcut(*data["shortcut"])
        parts = {"cells": cells, "script": script, "expected_call": expected_call, "shortcut": shortcut}
        return cls(**{**data, **parts, "reads": Reads(data["reads"])})
