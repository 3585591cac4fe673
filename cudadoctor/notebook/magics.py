"""The magics parse their arguments and hand over. Their docstrings are what `?` shows.

What needs torch is imported only once a magic needs it.
"""

from __future__ import annotations

import math
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from ..report import counted
from ..snapshot import environment
from ..snapshot.archive import Unreadable
from ..snapshot.memory import size_text
from . import keeping, page
from .doctor import Doctor

_CUDACHECK_USAGE = "%%cudacheck [--timeout SECONDS] [--full]"
_CUDADOCTOR_USAGE = (
    "%cudadoctor [status | restart [--discard] | restore [--overwrite] [--previous] | delete | guard on|off "
    "| recorder on|off]"
)
_GUARD_IS_ON = (
    " It raises at a bad value before the GPU sees it. Code under `torch.compile` runs uncompiled while the guard is "
    "on, so that it can be checked."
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
        doctor.with_torch().replay_in_cell(cell, options.timeout, options.full)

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
        if self.doctor.watch:
            self.doctor.watch.apply_switches()  # the recorder may have turned itself off, whatever the setting says
        page.Outlet(page.notice(f"The {name} is {state}.{_GUARD_IS_ON if (name, state) == ('guard', 'on') else ''}"))

    def _status(self) -> None:
        doctor, watch, mirror = self.doctor, self.doctor.watch, self.doctor.copying.checkpoints.mirror
        copied = f"{size_text(mirror.size)}, of at most {size_text(doctor.config.snapshot_limits().memory)}"
        if doctor.config.snapshot_memory_mb is None:
            copied += " (weights in training and optimizer state may also use the disk)"
        for reason, count in mirror.left_out().items():
            copied += f"; {counted(count, 'tensor')} left out, since {reason}"
        facts = {
            "CUDA context:": (watch and watch.describe_context()) or "absent: nothing has used a GPU yet",
            "Recorder:": "on" if (watch.is_recording if watch else doctor.config.recorder) else "off",
            "Guard:": "on" if doctor.config.guard else "off",
            "Copied from the GPU:": copied if doctor.config.snapshots else "nothing: `CudaDoctor.snapshots` is off",
            "Stored on disk:": keeping.stored(doctor.store),
        }
        page.Outlet(page.box(page.PLAIN, *(page.sentence(text, lead) for lead, text in facts.items())))

    def _restart(self, discard: bool = False) -> None:
        self.doctor.with_torch().restart(page.Outlet, discard)

    def _restore(self, overwrite: bool = False, previous: bool = False) -> None:
        doctor, store = self.doctor, self.doctor.store
        path = store.previous if previous else store.newest
        if doctor.watch and doctor.watch.notice_earlier_failure():
            raise UsageError("The CUDA context is still corrupted. Restart first, with %cudadoctor restart.")
        if not path.exists():
            raise UsageError(f"No {'earlier ' * previous}variables are saved for this notebook.")
        try:
            archive = store.open(path)
            environment.apply(archive.manifest.get("environment", {}))  # torch reads some of it as it is imported
            doctor.with_torch()
            from ..snapshot.restoring import restore

            result = restore(archive, doctor.program, overwrite)
        except (Unreadable, OSError) as error:
            raise UsageError(f"Nothing was restored from {path}: {error}. The file is still there.") from None
        if result.exhausted and not previous:
            store.mark_restored()
        page.Outlet(keeping.restored_card(result))
        doctor.copying.adopt_restored_variables()

    def _delete(self) -> None:
        store = self.doctor.store
        text = "This notebook's saved variables are deleted." if store.files else "Nothing is saved for this notebook."
        store.delete()
        page.Outlet(page.notice(text))
