"""Puts saved training into the models, optimizers and schedulers that the user has built with their fix."""

from .calls import usual_argument
from .cells import Which, signs_of, which_is
from .handover import Handover
from .waiting import Outcome, Waiting

__all__ = ["Handover", "Outcome", "Waiting", "Which", "signs_of", "usual_argument", "which_is"]
