"""How each type of object is read and rebuilt, and what it loses on the way."""

from .buffers import state_tensor
from .kinds import is_imported, kind_of
from .records import Status
from .substitutes import Inert, Missing, Unavailable

__all__ = ["Inert", "Missing", "Status", "Unavailable", "is_imported", "kind_of", "state_tensor"]
