"""Saves and restarts, only ever because the user has asked."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..snapshot.capture import Limits, Snapshot
from ..snapshot.frozen import Frozen
from ..snapshot.reach import ALL
from ..snapshot.saving import save
from . import front_ends, keeping, page
from .incident import AFTER_RESTART

if TYPE_CHECKING:
    from .doctor import Doctor


def restart(doctor: Doctor, show: Callable[[page.Block], Any], discard: bool = False) -> None:
    front_end = doctor.front_end
    try:
        safe = page.sentence("Nothing was saved.") if discard else _save(doctor)
    except (Exception, KeyboardInterrupt) as error:
        show(page.box(page.BAD, page.sentence(keeping.why_not_saved(error), lead="The kernel was not restarted.")))
        return
    if discard and doctor.incident and doctor.incident.saved:
        doctor.store.newest.unlink(missing_ok=True)
        doctor.incident.saved = None
    then = "" if discard else f" Then {AFTER_RESTART}."
    if not front_end.relaunches:
        show(page.box(page.PLAIN, safe, page.sentence(f"{front_end.restart}.{then}", lead="To restart,")))
        return
    text = f"A notice that the kernel has died or crashed is expected.{then}"
    show(page.box(page.PLAIN, safe, page.sentence(text, lead="Restarting.")))
    if doctor.prompt:
        doctor.prompt.withdraw()
    front_ends.exit_kernel(doctor.shell)


def _save(doctor: Doctor) -> page.Block:
    if incident := doctor.notice_earlier_failure():
        incident.save(doctor.store)
        if incident.save_error:
            raise incident.save_error
        return incident.what_is_safe()
    # The GPU can still be read, so nothing is given up for the sake of a budget.
    snapshot = Snapshot.take(ALL, doctor.mirror, Limits(sys.maxsize), cell_will_run=False)
    return keeping.what_is_safe(save(Frozen(snapshot, doctor.mirror), doctor.store, replace=False), "as they are now.")
