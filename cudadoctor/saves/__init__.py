"""What the user does with saved state: keeping it, finding it again, restoring it and exporting it."""

from .exporting import Exported, export
from .owners import Owner
from .restoring import Restored, Variable, restore
from .save import KEPT_DAYS, Save
from .saving import DiskFull, Saved, save_the_failure, save_the_present, the_present, weights_of
from .store import MOST_SAVES, SHARE_OF_DISK, Store, default_folder
from .survivors import Survivors

__all__ = [
    "KEPT_DAYS",
    "MOST_SAVES",
    "SHARE_OF_DISK",
    "DiskFull",
    "Exported",
    "Owner",
    "Restored",
    "Save",
    "Saved",
    "Store",
    "Survivors",
    "Variable",
    "default_folder",
    "export",
    "restore",
    "save_the_failure",
    "save_the_present",
    "the_present",
    "weights_of",
]
