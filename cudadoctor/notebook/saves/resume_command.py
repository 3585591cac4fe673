"""`%cudadoctor resume`, and `cudadoctor.checkpoint`."""

from __future__ import annotations

from typing import Any

from IPython.core.error import UsageError

from ...render import markup
from ...saves import Save, Store, Waiting, restore_for_resume
from ..events.doctor import Doctor
from ..notebook import Notebook
from ..outlets import Outlet
from . import resume_cards, save_list
from .commands import SaveCommands


class ResumeCommand:
    """Brings the variables back, and leaves the training waiting."""

    def __init__(self, notebook: Notebook, doctor: Doctor) -> None:
        self._notebook = notebook
        self._doctor = doctor
        self._commands = SaveCommands(notebook, doctor)

    def resume(self, which: str, *, here: bool) -> None:
        store = self._notebook.store
        save = self._commands.chosen(which)
        watch = self._doctor.watch
        waiting = watch and watch.resuming.waiting
        if here and waiting and (not which or (save and save.path == waiting.save.path)):
            self._mark_this_cell()
        elif save and (which or not (save.label.used_up or save.holds_only_weights)):
            self._resume(store, save, here)
        else:
            Outlet(markup.notice(_nothing_to_resume(store, save)))

    def drop(self) -> None:
        watch = self._doctor.watch
        save = self._notebook.store.usual()
        if watch and watch.resuming.waiting:
            save = watch.resuming.waiting.save
            watch.resuming.drop()
        elif save and not save.label.used_up:
            save.use_up()
        else:
            Outlet(markup.notice("No training is waiting."))
            return
        again = f"`%cudadoctor resume {save_list.number_of(self._notebook.store, save)}`"
        text = (
            "The waiting training is dropped. A model that already has it keeps it, until you build that model again."
        )
        Outlet(markup.notice(f"{text} {again} takes it after all."))

    def checkpoint(self, subject: Any) -> str | None:
        watch = self._doctor.watch
        if watch and watch.resuming.waiting:
            path = watch.resuming.checkpoint_for(subject)
            return str(path) if path else None
        save = self._notebook.store.usual()
        if save and not (save.label.used_up or isinstance(save.contents, Exception)) and save.contents.trainer:
            text = (
                "This trainer starts from its first step. To go on from the saved one, first run `%cudadoctor resume`."
            )
            Outlet(markup.notice(text, markup.UNSURE))
        return None

    def _resume(self, store: Store, save: Save, here: bool) -> None:
        notebook = self._notebook
        with self._commands.restoring(save) as watch:
            waiting = Waiting(save, notebook.program, notebook.copying.steps)
            restored = restore_for_resume(save, notebook.program, notebook.brought.names())
        self._commands.take_in(restored)
        resuming = watch.resuming
        outcome = resuming.start(waiting)
        if here and resuming.waiting:
            resuming.mark_as_failed_cell(notebook.cell_now)
        notebook.copying.adopt_restored_variables()
        resuming.enter_cell(notebook.cell_now, has_started=True)
        about = [*save_list.about(store, save), notebook.findings.bring_back(save)]
        Outlet(resume_cards.resumed_card(restored, outcome, waiting, about, is_here=resuming.is_in_failed_cell))
        if here:
            self._check_the_mark()

    def _mark_this_cell(self) -> None:
        resuming = self._doctor.with_torch().resuming
        resuming.mark_as_failed_cell(self._notebook.cell_now)
        resuming.enter_cell(self._notebook.cell_now, has_started=True)
        self._notebook.copying.adopt_restored_variables()
        self._check_the_mark()

    def _check_the_mark(self) -> None:
        resuming = self._doctor.with_torch().resuming
        if resuming.waiting and not resuming.is_in_failed_cell:
            raise UsageError("`--here` goes at the top of the cell that trains, and this cell has no code.")


def _nothing_to_resume(store: Store, save: Save | None) -> str:
    if not save:
        return "There is nothing to resume."
    if save.holds_only_weights:
        return f"There is nothing to resume. `{save_list.command_for(save)}` writes the weights that survived."
    again = f"`%cudadoctor resume {save_list.number_of(store, save)}`"
    return f"There is nothing to resume: the save of {save_list.when(save)} is used up. {again} takes it again."
