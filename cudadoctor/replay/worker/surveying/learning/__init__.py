"""From the tape of a few steps to plans that can judge any other batch."""

from .plans import Plans
from .programs import Rejection
from .slicing import Unfollowable, is_asked_about, lesson_of
from .tape import TAPE, Checked, is_chosen_by_the_model, is_data

__all__ = [
    "TAPE",
    "Checked",
    "Plans",
    "Rejection",
    "Unfollowable",
    "is_asked_about",
    "is_chosen_by_the_model",
    "is_data",
    "lesson_of",
]
