"""The record of which op wrote each tensor, and the walk back through it that gives a value its trail."""

from .record import RECORD, View, is_followable
from .regions import Region
from .story import Story
from .walk import Elements, Hop, How, Route, routes_of

__all__ = ["RECORD", "Elements", "Hop", "How", "Region", "Route", "Story", "View", "is_followable", "routes_of"]
