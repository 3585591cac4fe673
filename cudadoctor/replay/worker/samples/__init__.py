"""From a fault to the samples that its bad values came from, and to the names by which the user knows those."""

from .labels import Labels, Place
from .owners import Blame, Owner, blame_for
from .sources import Field, Length, Rows, Trace
from .telling import value_trail

__all__ = ["Blame", "Field", "Labels", "Length", "Owner", "Place", "Rows", "Trace", "blame_for", "value_trail"]
