"""The magics parse their arguments and hand over. Their docstrings are what `?` shows."""

from __future__ import annotations

import math
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from ..device.guard import EAGER_NOTICE
from ..device.probe import devices_in_use
from ..device.recorder import RECORDER
from ..report import counted
from ..snapshot.archive import Unreadable
from ..snapshot.memory import size_text
from ..snapshot.reach import ALL
from ..snapshot.restoring import restore
from . import cards, keeping, page
from .cells import Cell
from .doctor import Doctor
from .replays import InCell
from .restart import restart
from .table import Table, has_rows

_CUDACHECK_USAGE = "%%cudacheck [--timeout SECONDS] [--full]"
_CUDADOCTOR_USAGE = (
    "%cudadoctor [status | restart [--discard] | restore [--overwrite] [--previous] | delete | guard on|off "
    "| recorder on|off]"
)
_FLAGS = {"status": set(), "restart": {"--discard"}, "restore": {"--overwrite", "--previous"}, "delete": set()}


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


@magics_class
class DoctorMagics(Magics):
    def __init__(self, shell: Any, doctor: Doctor) -> None:
        super().__init__(shell)
        self.doctor = doctor

    def unregister(self) -> None:
        for kind, names in self.magics.items():
            for name in names:
                self.shell.magics_manager.magics[kind].pop(name, None)

    @magic_arguments()
    @argument("--timeout", type=seconds, metavar="SECONDS", help="Stop after this long, and say how far it got.")
    @argument("--full", action="store_true", help="Skip the fast scan, and compute everything.")
    @no_var_expand
    @line_cell_magic
    def cudacheck(self, line: str, cell: str | None = None) -> None:
        """Rerun code on the CPU, and show the value that the GPU would fail on.

        `%%cudacheck` at the top of a cell replays that cell. `%cudacheck` alone replays the cell that failed.

        The replay runs in another process, on a copy of your variables: from before the failed cell if the
        GPU has failed, and otherwise as they are now. Code that uses CUDA runs unedited, even with no GPU.
        Your variables and files stay as they are, so you can edit the cell to try a fix before restarting.

        A finding is shown, never raised. `cudadoctor.last_report()` has it as data.
        """
        doctor = self.doctor
        doctor.has_spoken = True
        try:
            options = parse_argstring(self.cudacheck, line.partition("#")[0])
        except (UsageError, ValueError) as error:
            raise UsageError(f"{error}\nusage: {_CUDACHECK_USAGE}") from None
        incident = doctor.notice_earlier_failure()
        replayed = doctor.failed_cell if cell is None else Cell(cell, "this cell", lines_above=1)
        if replayed is None:
            raise UsageError("No failed cell is known. Put %%cudacheck on the first line of the cell to check.")
        if doctor.prompt:
            doctor.prompt.stop_replay()
        listener = InCell(doctor.front_end.can_update)
        try:
            report = doctor.replays.run(replayed, incident, listener, options.timeout, options.full)
        finally:
            listener.finish()
        page.Outlet(cards.replay_card(report))
        if doctor.front_end.can_update and has_rows(report):
            page.Outlet(Table(report))

    @no_var_expand
    @line_magic
    def cudadoctor(self, line: str) -> None:
        """Show the state of the GPU and of your saved variables, or change it.

        %cudadoctor
            Show the status: the context, the switches, what has been copied, and what is stored.
        %cudadoctor restart [--discard]
            Save your variables and restart the kernel. If saving fails, it does not restart. `--discard`
            keeps nothing. In VS Code and the terminal it saves, and tells you how to restart.
        %cudadoctor restore [--overwrite] [--previous]
            Bring the saved variables back. `--overwrite` replaces names that you have defined since the
            restart. `--previous` takes an older save that was never restored.
        %cudadoctor delete
            Delete this notebook's saved variables from the disk.
        %cudadoctor guard on|off
            Raise at a bad value before the GPU sees it, so that no restart is needed. Off by default, since
            it waits for the GPU at each checked operation.
        %cudadoctor recorder on|off
            Name the bad value as soon as the GPU fails. On by default.

        `%config CudaDoctor` lists the settings.
        """
        self.doctor.has_spoken = True
        command, *words = line.partition("#")[0].split() or ["status"]
        if command in ("guard", "recorder") and words in (["on"], ["off"]):
            self._switch(command, words[0])
        elif command in _FLAGS and set(words) <= _FLAGS[command]:
            getattr(self, f"_{command}")(**{flag.removeprefix("--"): True for flag in words})
        else:
            raise UsageError(f"%cudadoctor does not take `{line.strip()}`\nusage: {_CUDADOCTOR_USAGE}")

    def _switch(self, name: str, state: str) -> None:
        setattr(self.doctor.config, name, state == "on")
        self.doctor.apply_switches()  # the recorder may have turned itself off, whatever the setting says
        more = f" It raises at a bad value before the GPU sees it. {EAGER_NOTICE}" if name + state == "guardon" else ""
        page.Outlet(page.notice(f"The {name} is {state}.{more}"))

    def _status(self) -> None:
        doctor, mirror = self.doctor, self.doctor.mirror
        alive = "healthy" if devices_in_use() else "absent: nothing has used a GPU yet"
        copied = f"{size_text(mirror.size)}, of at most {size_text(doctor.config.snapshot_limits().memory)}"
        for reason, count in mirror.left_out().items():
            copied += f"; {counted(count, 'tensor')} left out, since {reason}"
        facts = {
            "CUDA context:": "corrupted: the GPU needs a restart" if doctor.notice_earlier_failure() else alive,
            "Recorder:": "on" if RECORDER.is_on else "off",
            "Guard:": "on" if doctor.config.guard else "off",
            "Copied from the GPU:": copied,
            "Stored on disk:": keeping.stored(doctor.store),
        }
        page.Outlet(page.box(page.PLAIN, *(page.sentence(text, lead) for lead, text in facts.items())))

    def _restart(self, discard: bool = False) -> None:
        restart(self.doctor, page.Outlet, discard)

    def _restore(self, overwrite: bool = False, previous: bool = False) -> None:
        store = self.doctor.store
        path = store.previous if previous else store.newest
        if self.doctor.notice_earlier_failure():
            raise UsageError("The CUDA context is still corrupted. Restart first, with %cudadoctor restart.")
        if not path.exists():
            raise UsageError(f"No {'earlier ' * previous}variables are saved for this notebook.")
        try:
            result = restore(store.open(path), overwrite)
        except (Unreadable, OSError) as error:
            raise UsageError(f"Nothing was restored from {path}: {error}. The file is still there.") from None
        if result.exhausted and not previous:
            store.mark_restored()
        page.Outlet(keeping.restored_card(result))
        self.doctor.copy_tensors(ALL)

    def _delete(self) -> None:
        store = self.doctor.store
        text = "This notebook's saved variables are deleted." if store.files else "Nothing is saved for this notebook."
        store.delete()
        page.Outlet(page.notice(text))
