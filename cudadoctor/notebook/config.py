"""The budgets and switches behind `%config CudaDoctor`."""

from __future__ import annotations

import math
from pathlib import Path

from traitlets import Bool, Float, Unicode, default
from traitlets.config import Configurable

from ..machine.memory import memory_for_a_replay, recently_available_memory
from ..moment import Limits, Pace
from ..replay.system import may_fetch_samples
from ..saves import default_folder

_MB = 1_000_000


class CudaDoctor(Configurable):
    """The settings. The class's name is what users type after `%config`."""

    recorder = Bool(True, help="Name the bad value at once when the GPU fails.").tag(config=True)
    guard = Bool(False, help="Raise an error at a bad value, before the GPU sees it.").tag(config=True)
    name_samples = Bool(
        help="After a failure, load the last batches again in another process, to name the bad sample."
    ).tag(config=True)
    snapshots = Bool(True, help="Copy variables before each cell, so that a GPU error cannot lose them.").tag(
        config=True
    )
    autosave = Bool(True, help="Save the variables as soon as the GPU has failed.").tag(config=True)
    state_folder = Unicode(
        "", help="Saved variables go in a `cudadoctor` folder inside this one. The default is your cache folder."
    ).tag(config=True)
    snapshot_memory_mb = Float(
        None,
        min=0,
        allow_none=True,
        help="The most that is copied. The default is a quarter of the free memory, "
        "and for training also half the free disk.",
    ).tag(config=True)
    snapshot_seconds = Float(
        10, min=0, help="The longest that copying may take, before a cell and again after it."
    ).tag(config=True)
    checkpoint_seconds = Float(
        30,
        min=0,
        allow_none=True,
        help="The least time between copies of the weights inside a cell. They take at most 1% of the time. "
        "0 copies at every optimizer step, whatever it costs, and None never does.",
    ).tag(config=True)
    worker_memory_mb = Float(
        None, min=0, allow_none=True, help="The most that a replay may use. The default is 80% of the free memory."
    ).tag(config=True)

    @default("name_samples")
    def _name_samples(self) -> bool:
        return may_fetch_samples()

    def snapshot_limits(self, patient: bool = False) -> Limits:
        """How much may be copied, and for how long.

        `patient` is for a copy that the user has asked for, or whose time is paid for in another way.
        """
        given = self.snapshot_memory_mb
        memory = recently_available_memory() // 4 if given is None else int(given * _MB)
        return Limits(memory, math.inf if patient else self.snapshot_seconds, may_use_disk=given is None)

    def pace(self) -> Pace:
        return Pace(math.inf if self.checkpoint_seconds is None else self.checkpoint_seconds)

    def worker_memory(self) -> int:
        given = self.worker_memory_mb
        return memory_for_a_replay() if given is None else int(given * _MB)

    def state_path(self) -> Path:
        return Path(self.state_folder).expanduser().absolute() / "cudadoctor" if self.state_folder else default_folder()
