"""Decides when waiting training goes in, and when it has waited long enough."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ...device.probe import probe
from ...device.training import optimizers
from ...device.training.forwards import ForwardHook, holds_any
from ...moment import parameters_of
from ...own_errors import hide
from ...saves import Handover, Outcome, Waiting, Which, signs_of, which_is
from ..notebook import CellNow
from . import resume_cards
from .copying import Copying
from .training import Training

_MOST_HINTS_SOUGHT = 4  # in one cell, since each search is a walk


class _Followers:
    """Optimizers that got their state while their weights were on the CPU. `model.to(device)` would leave it there."""

    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, filled: Iterable[Any]) -> None:
        self._optimizers.update(one for one in filled if any(weight.is_cpu for weight in parameters_of(one)))
        optimizers.listen(self, on=bool(self._optimizers))

    def before_step(self, optimizer: Any) -> None:
        if optimizer in self._optimizers:
            self._optimizers.discard(optimizer)
            optimizer.load_state_dict(optimizer.state_dict())  # which moves each state to its weight

    def after_step(self, optimizer: Any) -> None:
        if not self._optimizers:
            optimizers.listen(self, on=False)


class Resuming:
    """The training that `%cudadoctor resume` has left waiting, if any.

    Models that are built again get it only in the failed cell, so that earlier cells see what they first saw.
    """

    def __init__(self, copying: Copying, training: Training, say: Callable[[list[str]], None]) -> None:
        self.waiting: Waiting | None = None
        self._copying = copying
        self._training = training
        self._say = say
        self._hook = ForwardHook(self._before_forward)
        self._handover = Handover()
        self._followers = _Followers()
        self._which = Which.NEW
        self._is_handed_over = False
        self._said: set[str] = set()
        self._unserved: weakref.WeakSet[Any] = weakref.WeakSet()
        self._idle: set[int] = set()  # the modules that no such optimizer trains
        self._has_stepped = False
        self._looked_at: set[int] = set()

    def start(self, waiting: Waiting) -> Outcome:
        """Puts the training into what exists now, and keeps it waiting for what is built later."""
        self.stop()
        self.waiting = waiting
        optimizers.listen(self)
        outcome = self._put_into_what_exists(waiting)
        self._said = set(outcome.lines)
        if not (waiting.signs or waiting.models):
            self._finish()
        return outcome

    def stop(self) -> None:
        self._leave_cell()
        self._is_handed_over = False
        self.waiting = None
        optimizers.listen(self, on=False)

    def drop(self) -> None:
        assert self.waiting
        self.waiting.save.use_up()
        self.stop()

    def mark_as_failed_cell(self, cell: CellNow) -> None:
        assert self.waiting
        self.waiting.signs = signs_of(cell.source, cell.id, [], [])

    @property
    def is_in_failed_cell(self) -> bool:
        return self._which is Which.FAILED

    def enter_cell(self, cell: CellNow, *, has_started: bool = False) -> None:
        """Takes note of a cell, ahead of the copy of its variables unless it `has_started`."""
        waiting = self.waiting
        if not has_started:
            self._leave_cell()
            self._said.clear()
        if not waiting or self.is_in_failed_cell:
            return
        self._which = which_is(cell.source, cell.id, waiting.signs) if waiting.signs else Which.NEW
        with self._harmless():
            if self.is_in_failed_cell:
                waiting.begin_cell()
                self._tell(waiting.lines_on_folds())
                if waiting.has_checkpoint:
                    self._await_training()
                elif waiting.models:
                    self._tell(self._put_into_what_exists(waiting).lines)
            elif self._is_handed_over:
                self._await_training()

    def after_cell(self, has_succeeded: bool) -> None:
        if self.waiting and self.is_in_failed_cell and has_succeeded and not self.waiting.had_trained:
            self._finish()
        self._leave_cell()

    def checkpoint_for(self, subject: Any) -> Path | None:
        """A checkpoint from which this Trainer or LightningModule goes on, if the waiting training is its own."""
        assert self.waiting
        if self._which is Which.ANOTHER:
            self._tell([resume_cards.not_in_this_cell(self.waiting)])
            return None
        path, lines = self._handover.write(self.waiting, subject)
        self._tell(lines)
        if path:
            self._is_handed_over = True
            self._await_training()
        return path

    def before_step(self, optimizer: Any) -> None:
        """The last chance, for a model that no forward hook has seen, and for a scheduler that came after one."""
        if self.waiting and self._awaits_training and not self._has_stepped:
            self._has_stepped = True
            with self._harmless():
                self._put_in(optimizer, only_new=True)

    def after_step(self, optimizer: Any) -> None:
        waiting = self.waiting
        if not waiting:
            return
        with self._harmless():
            if self.is_in_failed_cell or self._is_handed_over:
                self._finish(optimizer)
            elif id(optimizer) not in self._looked_at and len(self._looked_at) < _MOST_HINTS_SOUGHT:
                self._looked_at.add(id(optimizer))
                if not waiting.signs and waiting.has_gone_into(parameters_of(optimizer)):
                    self._finish()  # no failed cell is known, so this is where training goes on
                elif name := waiting.rebuilt_model_of(optimizer):
                    self._tell([resume_cards.trains_elsewhere(name, waiting)])

    @property
    def _awaits_training(self) -> bool:
        return bool(self.waiting and self.waiting.has_checkpoint and (self.is_in_failed_cell or self._is_handed_over))

    def _put_into_what_exists(self, waiting: Waiting) -> Outcome:
        outcome = waiting.put_in(waiting.living())
        self._followers.add(outcome.optimizers)
        return outcome

    def _await_training(self) -> None:
        """Waits for the first forward pass of weights that an optimizer holds."""
        assert self.waiting
        self._has_stepped = False
        for optimizer in self.waiting.living().optimizers:
            self._note_optimizer(optimizer.value)
        optimizers.listen_for_new_weights(self._note_optimizer)

    def _note_optimizer(self, optimizer: Any) -> None:
        self._unserved.add(optimizer)
        self._idle.clear()
        self._hook.switch(on=True)

    def _before_forward(self, module: Any) -> None:
        if id(module) in self._idle:
            return
        with self._harmless():
            self._idle.add(id(module))
            for optimizer in list(self._unserved):
                if holds_any(module, set(map(id, parameters_of(optimizer)))):
                    self._put_in(optimizer, only_new=False)
                    break

    def _put_in(self, optimizer: Any, only_new: bool) -> None:
        waiting = self.waiting
        assert waiting
        self._hook.switch(on=False)  # until there is a new optimizer, for which the model may have been built again
        self._unserved.clear()
        outcome = waiting.put_in(waiting.living(optimizer=optimizer), only_new=only_new, with_random_state=True)
        if only_new:
            for weight in outcome.weights:
                weight.grad = None  # which is of the untrained weights
        self._tell(outcome.lines)
        if outcome.weights or outcome.optimizers:
            if not self._is_handed_over:
                self._tell(resume_cards.trainer_counts_anew(waiting))
            self._copying.note_changed(outcome.cells_work)
            self._training.take_checkpoint_now(optimizer)  # or a second failure would save the untrained weights

    def _finish(self, optimizer: Any = None) -> None:
        assert self.waiting
        if self.is_in_failed_cell:
            self._tell(self.waiting.lines_at_the_end(optimizer))
        self.drop()

    def _leave_cell(self) -> None:
        self._which = Which.NEW
        self._hook.switch(on=False)
        optimizers.listen_for_new_weights(None)
        self._unserved.clear()
        self._looked_at.clear()

    def _tell(self, lines: list[str]) -> None:
        if news := [line for line in lines if line not in self._said]:
            self._said.update(news)
            self._say(news)

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        """A context that ends the wait at a fault, and leaves the save as it was."""
        try:
            yield
        except Exception as error:
            self.stop()
            if not (torch.cuda.is_initialized() and probe()):
                hide(error)
                self._say([resume_cards.could_not(error)])
