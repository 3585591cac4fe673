"""Keeps count of the samples that a pass has checked, and reads the rest at the speed of their loader.

From the first steps of a loop it learns the ops that lead from a batch to each check. It runs only those on the other
batches, and hands the loop a batch that they reject or cannot judge.
"""

from .culprits import Breach
from .learning import TAPE, Checked
from .survey import SURVEY

__all__ = ["SURVEY", "TAPE", "Breach", "Checked"]
