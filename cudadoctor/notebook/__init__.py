"""Events, magics, the restart, the card and the table: all that needs IPython."""

from __future__ import annotations

from typing import Any

from .events.doctor import Doctor
from .magics import DoctorMagics
from .notebook import Notebook

_loaded: DoctorMagics | None = None


def load(shell: Any) -> None:
    global _loaded
    # One doctor for the life of the process, so that `%reload_ext` does not forget a failure.
    if not _loaded:
        notebook = Notebook(shell)
        _loaded = DoctorMagics(notebook, Doctor(notebook))
    shell.register_magics(_loaded)
    _loaded.doctor.attach()


def unload() -> None:
    if _loaded:
        _loaded.doctor.detach()
        _loaded.unregister()
