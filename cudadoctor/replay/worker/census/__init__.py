"""Finds the samples behind a fault: first in the batch that failed, and then in the whole dataset.

It is told its deadline and where to send what it finds, and never ends the pass itself.
"""

from .by_reading import by_reading
from .counting import Bad, Counter, Reading, Terms
from .naming import Namer
from .rereading import recording
from .sources import Field, Length, Rows, Trace
from .suspects import Suspects
from .telling import value_trail

__all__ = [
    "Bad",
    "Counter",
    "Field",
    "Length",
    "Namer",
    "Reading",
    "Rows",
    "Suspects",
    "Terms",
    "Trace",
    "by_reading",
    "recording",
    "value_trail",
]
