"""Finds the samples behind a fault: first in the batch that failed, and then in the whole dataset.

It is told its deadline and where to send what it finds, and never ends the pass itself.
"""

from .by_reading import by_reading
from .by_scanning import Scanning
from .counting import Counter, Terms
from .sources import Trace
from .suspects import Suspects
from .telling import value_trail

__all__ = ["Counter", "Scanning", "Suspects", "Terms", "Trace", "by_reading", "value_trail"]
