"""Saves and restarts, only ever because the user has asked."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..snapshot.saving import save_the_present
from . import front_ends, keeping, page
from .incident import AFTER_RESTART

if TYPE_CHECKING:
    from .doctor import Doctor


def restart(doctor: Doctor, show: Callable[[page.Block], Any], discard: bool = False) -> None:
    front_end, watch = doctor.front_end, doctor.with_torch()
    try:
        safe = page.sentence("Nothing was saved.") if discard else _save(doctor)
    except (Exception, KeyboardInterrupt) as error:
        show(page.box(page.BAD, page.sentence(keeping.why_not_saved(error), lead="The kernel was not restarted.")))
        return
    if discard and watch.incident and watch.incident.saved:
        doctor.store.newest.unlink(missing_ok=True)
        watch.incident.saved = None
    then = "" if discard else f" Then {AFTER_RESTART}."
    if not front_end.relaunches:
        show(page.box(page.PLAIN, safe, page.sentence(f"{front_end.restart}.{then}", lead="To restart,")))
        return
    text = f"A notice that the kernel has died or crashed is expected.{then}"
    show(page.box(page.PLAIN, safe, page.sentence(text, lead="Restarting.")))
    if watch.prompt:
        watch.prompt.withdraw()
    front_ends.exit_kernel(doctor.shell)


def _save(doctor: Doctor) -> page.Block:
    if incident := doctor.with_torch().notice_earlier_failure():
        incident.save(doctor.store)
        if incident.save_error:
            raise incident.save_error
        return incident.what_is_safe()
    return keeping.what_is_safe(save_the_present(doctor.copying.checkpoints, doctor.store), "as they are now.")
