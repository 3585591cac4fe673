"""Finds the samples behind a fault: first in the batch that failed, and then in the whole dataset."""

from .attribution import Attribution
from .onward import Onward
from .survey import take_census

__all__ = ["Attribution", "Onward", "take_census"]
