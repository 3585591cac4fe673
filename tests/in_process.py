"""A notebook without a kernel: cells run in this process, with a checkpoint before each as the extension takes it."""

import textwrap

import cloudpickle

from cudadoctor.program import Program
from cudadoctor.snapshot.budget import Limits
from cudadoctor.snapshot.checkpoint import Checkpoints
from cudadoctor.snapshot.frozen import Frozen
from cudadoctor.snapshot.reach import reach_of
from cudadoctor.snapshot.restoring import restore
from cudadoctor.snapshot.saving import save, save_the_present
from cudadoctor.snapshot.store import Store

IMPORTS = "import collections, gc, io, os, random, threading, weakref, numpy as np, torch; from torch import nn"


class Notebook:
    def __init__(self, folder, *cells, limits=None):
        self.folder, self.store, self.limits = folder, Store(folder / "saves", "test"), limits or Limits()
        self.program = Program({"__name__": "__main__", "In": []})
        self.checkpoints = Checkpoints(self.program)
        self.run(*cells)

    def __getitem__(self, expression):
        return eval(expression, self.program.namespace)

    def run(self, *cells):
        for cell in cells:
            reach = self._execute(cell)[0]
            self.checkpoints.after_cell(reach, self.limits)

    def freeze(self, cell):
        """Runs the cell, and takes it that the GPU failed at its end."""
        return Frozen(self._execute(cell)[1], is_late=False)

    def fail(self, cell="pass"):
        """Returns the records that the card would show."""
        return self.save(self.freeze(cell))

    def save(self, frozen=None):
        if frozen is None:
            return save_the_present(self.checkpoints, self.store).records
        state, unfinished = frozen.for_saving()
        return save(state, self.store, False, unfinished).records

    def restored(self):
        """A new notebook, after `%cudadoctor restore`."""
        cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()  # as in a new process
        fresh = Notebook(self.folder)
        result = restore(self.store.open(self.store.newest), fresh.program, overwrite=False)
        fresh.outcomes, fresh.notes = {one.name: one for one in result.outcomes}, " ".join(result.notes)
        return fresh

    def _execute(self, cell):
        self.program.namespace["In"].append(cell := textwrap.dedent(cell))
        checkpoint = self.checkpoints.before_cell(reach := reach_of(cell), self.limits)
        exec(cell, self.program.namespace)
        return reach, checkpoint
