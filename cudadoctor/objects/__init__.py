"""How each type of object is read and rebuilt, and what it loses on the way."""

from . import entries
from .buffers import state_tensor
from .records import Status
from .substitutes import Inert, Missing, Unavailable
from .table import is_imported

__all__ = ["Inert", "Missing", "Status", "Unavailable", "entries", "is_imported", "state_tensor"]
