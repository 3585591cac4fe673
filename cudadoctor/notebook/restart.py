"""Saves and restarts, only ever because the user has asked."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..report import listed
from ..snapshot.saving import Saved, save_the_present
from . import front_ends, keeping, page

if TYPE_CHECKING:
    from .doctor import Doctor

Show = Callable[[page.Block], Any]


class Restarter:
    def __init__(self, doctor: Doctor) -> None:
        self._doctor = doctor
        self._refusal: tuple[Saved, int] | None = None
        """What was saved when a restart was last refused, and the number of that cell."""

    def save(self, show: Show) -> None:
        if result := self._try_to_save(show, "Your variables are not saved."):
            saved, safe = result
            then = self._then(saved)
            show(page.box(page.GOOD, safe, page.sentence(f"After a restart, {then}.") if then else page.NOTHING))

    def restart(self, show: Show, discard: bool = False) -> None:
        doctor, saved, safe = self._doctor, None, page.sentence("Nothing was saved.")
        watch = doctor.with_torch()
        if discard and watch.incident:
            watch.incident.discard_save()
        elif not discard:
            if not (result := self._try_to_save(show, "The kernel was not restarted.")):
                return
            saved, safe = result
            if not watch.incident and self._refuses(saved):
                why = f"It would lose {listed(saved.lost)}. To restart anyway, run `%cudadoctor restart` again."
                show(page.box(page.UNSURE, page.sentence(why, lead="The kernel was not restarted."), safe))
                return
        front_end, then = doctor.front_end, f" Then {self._then(saved)}." if saved and saved.file else ""
        if not front_end.relaunches:
            show(page.box(page.PLAIN, safe, page.sentence(f"{front_end.restart}.{then}", lead="To restart,")))
            return
        text = f"A notice that the kernel has died or crashed is expected.{then}"
        show(page.box(page.PLAIN, safe, page.sentence(text, lead="Restarting.")))
        if watch.prompt:
            watch.prompt.withdraw()
        doctor.copying.forget()
        front_ends.exit_kernel(doctor.shell)

    def _then(self, saved: Saved | None) -> str | None:
        return keeping.after_restart(saved, self._doctor.saves_need_a_path)

    def _refuses(self, saved: Saved) -> bool:
        """The GPU still works, so the user can yet rescue what a save cannot hold. They are told once."""
        known = self._refusal[0].lost if self._refusal else []
        is_news = not set(saved.lost) <= set(known)
        self._refusal = (saved, self._doctor.shell.execution_count) if is_news else None
        return is_news

    def _try_to_save(self, show: Show, lead: str) -> tuple[Saved, page.Block] | None:
        try:
            return self._save()
        except (Exception, KeyboardInterrupt) as error:
            show(page.box(page.BAD, page.sentence(keeping.why_not_saved(error), lead=lead)))
            return None

    def _save(self) -> tuple[Saved, page.Block]:
        doctor = self._doctor
        if incident := doctor.with_torch().notice_earlier_failure():
            incident.save()
            if incident.save_error:
                raise incident.save_error
            assert incident.saved
            return incident.saved, incident.what_is_safe()
        is_repeat = self._refusal and doctor.shell.execution_count <= self._refusal[1] + 1
        replacing = self._refusal[0].file if self._refusal and is_repeat else None
        saved = save_the_present(doctor.copying.checkpoints, doctor.store, replacing)
        doctor.copying.note_saved(saved)
        return saved, keeping.what_is_safe(saved, doctor.store, keeping.AS_THEY_ARE)
