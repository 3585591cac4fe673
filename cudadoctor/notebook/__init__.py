"""Events, magics, the restart, the card and the table: the only room that draws anything."""

from __future__ import annotations

from typing import Any

from .doctor import Doctor
from .magics import DoctorMagics

_loaded: DoctorMagics | None = None


def load(shell: Any) -> None:
    global _loaded
    # One doctor for the life of the process, so that `%reload_ext` does not forget a failure.
    _loaded = _loaded or DoctorMagics(shell, Doctor(shell))
    shell.register_magics(_loaded)
    _loaded.doctor.attach()


def unload() -> None:
    if _loaded:
        _loaded.doctor.detach()
        _loaded.unregister()
