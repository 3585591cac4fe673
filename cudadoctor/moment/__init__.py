"""The program at one moment, in memory: its variables as a graph, copies of their tensors, and its settings."""

from .checkpoint import Checkpoint, Checkpoints, is_training_in_a_thread
from .copies.blocks import Lack
from .copies.budget import Limits, Rank, Thing
from .copies.mirror import Key, Mirror, Sighting
from .frozen import Frozen, keep_alive
from .process import environment, modules, settings
from .reach import ALL, Reach, edited_by, reach_of
from .roots import Root, own_name
from .state import State
from .training.frames import local_models, locals_of
from .training.loops import is_assigned_in_a_loop, position_in
from .training.pace import Pace
from .training.progress import InsideCell
from .training.steps import Steps, parameters_of
from .training.trainers import Library, library_of
from .weights import Weights

__all__ = [
    "ALL",
    "Checkpoint",
    "Checkpoints",
    "Frozen",
    "InsideCell",
    "Key",
    "Lack",
    "Library",
    "Limits",
    "Mirror",
    "Pace",
    "Rank",
    "Reach",
    "Root",
    "Sighting",
    "State",
    "Steps",
    "Thing",
    "Weights",
    "edited_by",
    "environment",
    "is_assigned_in_a_loop",
    "is_training_in_a_thread",
    "keep_alive",
    "library_of",
    "local_models",
    "locals_of",
    "modules",
    "own_name",
    "parameters_of",
    "position_in",
    "reach_of",
    "settings",
]
