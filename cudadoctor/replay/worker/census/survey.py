"""The census of one fault, by reading its field for the whole dataset."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from typing import NoReturn

import numpy as np
import torch

from ....advice import explain
from ....own_errors import harmless
from ....report import Census
from ..current import PASS
from . import readers
from .attribution import Attribution
from .counting import Counter
from .onward import Onward
from .sources import Field, Length, Rows
from .verifying import Checker


def take_census(fault: Attribution, has_fixed_range: bool, can_go_on: bool) -> Onward:
    """Ends the pass, unless only the cell itself can tell which other samples are bad."""
    source = fault.source
    if not fault.shown:
        PASS.end()
    with harmless(), contextlib.suppress(readers.RangeVaries):
        if isinstance(source, Rows) and has_fixed_range and source.is_unaltered:
            checker, rows = (
                Checker(fault.requirement, source.values.shape[1:], source.columns),
                np.arange(len(source.values)),
            )
            _count(
                fault,
                len(rows),
                readers.read_column(readers.column_of_array(source.values, checker), rows, rows, checker),
            )
        elif isinstance(source, Field) and has_fixed_range and source.is_unaltered:
            checker = Checker(fault.requirement, source.tensor.shape[1:], source.columns)
            with fault.reading():
                _count(fault, len(source.batch.epoch.dataset), readers.read_field(source, checker, fault.about))
    PASS.send("census", census=None)  # whatever has been read cannot be trusted
    if can_go_on and isinstance(source, (Field, Length)):
        with harmless():
            return Onward(fault)
    PASS.end()


def _count(fault: Attribution, total: int, readings: Iterator[readers.Reading]) -> NoReturn:
    counter = Counter(Census(total), fault.row, fault.shown)
    gc.freeze()  # looking through the notebook's objects again and again would cost more than the reading
    for reading in readings:
        counter.add(reading)
        if counter.is_out_of_time:
            break
    counter.census.is_complete = counter.census.checked + counter.census.unreadable == total
    counter.send()
    if population := counter.tally(fault.requirement):
        census = dataclasses.replace(counter.census, rows=counter.first_rows)
        finding = dataclasses.replace(fault.evidence.finding, census=census)
        with torch._C.DisableTorchFunction():
            explain(dataclasses.replace(fault.evidence, finding=finding, population=population, column=fault.column))
        PASS.send("advice", finding=dataclasses.asdict(finding))
    PASS.end()
