"""A notebook without a kernel: cells run in this process, with a checkpoint before each as the extension takes it."""

import itertools
import linecache
import math
import textwrap
import time
from unittest import mock

import cloudpickle

from cudadoctor.device.training import optimizers
from cudadoctor.moment.checkpoint import Checkpoints
from cudadoctor.moment.copies.budget import Limits
from cudadoctor.moment.frozen import Frozen
from cudadoctor.moment.process import environment
from cudadoctor.moment.reach import reach_of
from cudadoctor.moment.training.pace import Pace
from cudadoctor.moment.training.progress import InsideCell
from cudadoctor.program import Program
from cudadoctor.saves.owners import Owner
from cudadoctor.saves.restoring import Terms, restore
from cudadoctor.saves.saving import save_the_failure, save_the_present
from cudadoctor.saves.store import Store

IMPORTS = "import collections, gc, io, os, random, threading, weakref, numpy as np, torch; from torch import nn"
_numbers = itertools.count()


def _compiled(cell):
    name = f"<cell {next(_numbers)}>"
    linecache.cache[name] = len(cell), None, cell.splitlines(keepends=True), name
    return compile(cell, name, "exec")


class Notebook:
    def __init__(self, folder, *cells, limits=None, checkpoint_seconds=math.inf):
        self.folder, self.store, self.limits = folder, Store(folder / "saves", Owner("test")), limits or Limits()
        self.program = Program({"__name__": "__main__", "In": []})
        self.checkpoints = Checkpoints(self.program)
        self.checkpoint_seconds, self.is_healthy = checkpoint_seconds, lambda: True
        self.run(*cells)

    def __getitem__(self, expression):
        return eval(expression, self.program.namespace)

    @property
    def file(self):
        return self.store.saves()[0]

    def run(self, *cells):
        for cell in cells:
            reach = self._execute(cell)[0]
            self.checkpoints.after_cell(reach, self.limits)

    def freeze(self, cell):
        """Runs the cell, and takes it that the GPU failed at its end."""
        return Frozen(self._execute(cell)[1], is_late=False, progress=self._progress)

    def fail(self, cell="pass"):
        """Returns the records that the card would show."""
        return self.save(self.freeze(cell))

    def save(self, frozen=None):
        saved = save_the_failure(frozen, self.store) if frozen else save_the_present(self.checkpoints, self.store)
        records = saved.file.open().records if saved.file else saved.records
        return {name: record for name, record in records.items() if ":" not in name}

    def restored(self, *cells, latest=False, overwrite=False):
        """A new notebook, after these cells and `%cudadoctor restore`."""
        cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()  # as in a new process
        fresh, archive = Notebook(self.folder, *cells), self.file.open()
        archive = archive.at_latest() if latest else archive
        environment.apply(archive.manifest["environment"])
        result = restore(archive, fresh.program, Terms(overwrite), self.file.label)
        fresh.outcomes, fresh.notes = {one.name: one for one in result.variables}, " ".join(result.notes)
        return fresh

    def _execute(self, cell):
        self.program.namespace["In"].append(cell := textwrap.dedent(cell))
        checkpoint = self.checkpoints.before_cell(reach := reach_of(cell), self.limits)
        self._progress = InsideCell(self.checkpoints, reach, Pace(self.checkpoint_seconds), lambda step: None)
        with mock.patch.object(optimizers, "_listeners", []):  # the kernel's own must not hear of these steps
            optimizers.listen(self)
            exec(_compiled(cell), self.program.namespace)
        return reach, checkpoint

    def before_step(self, optimizer):
        pass

    def after_step(self, optimizer):
        if self.checkpoints.steps.count(optimizer) and time.monotonic() >= self._progress.pace.due:
            self._progress.attempt(optimizer, self.limits, self.is_healthy)
