"""The training in one save, from `%cudadoctor resume` until the user's objects have it and train on."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...archive.reader import Archive, Unreadable
from ...moment.copies.mirror import Key
from ...moment.naming import own_names
from ...moment.process import settings
from ...moment.training.living import Living, LivingHelper, LivingModel, living_in
from ...moment.training.record import SavedModel, Training
from ...moment.training.steps import Steps, keys_of, parameters_of
from ...moment.walk import undisturbed
from ...program import Program
from ...words import listed
from ..save import Save
from . import models, optimizers, scalers
from .models import Pair, Plan
from .schedulers import Schedules


class Outcome(NamedTuple):
    """What has come of one attempt to put the training in."""

    lines: list[str]
    """One for what went in, and one for each other decision."""
    has_refused: bool
    weights: tuple[Any, ...] = ()
    """The living tensors that have been given their saved values."""
    cells_work: tuple[Key, ...] = ()
    """The storages of those that the failed cell had trained or changed."""
    optimizers: tuple[Any, ...] = ()
    """Those that have been given their state."""


class Waiting:
    """Saved training that can go into living objects. It stays in the file, and holds no GPU memory."""

    def __init__(self, save: Save, program: Program, steps: Steps) -> None:
        self.save = save
        before = save.open()
        self.archive: Archive = before.at_latest()
        self._settings_before = before.settings()
        self.training = self.archive.training(verify=False)
        failure = self.archive.manifest["failure"]
        self.signs = failure["signs"] if failure else None
        """Of the cell in which it goes into models that were built again."""
        self.had_trained = bool(failure and failure["has_trained"])
        self._program = program
        self._steps = steps
        self._schedules = Schedules()
        self._filled: set[Key] = set()
        self._served: weakref.WeakSet[Any] = weakref.WeakSet()
        self._accounted_for: set[tuple[Any, ...]] = set()
        self._trainers_model: weakref.ref[Any] | None = None

    @property
    def has_checkpoint(self) -> bool:
        """Whether the training is from inside the failed cell, and not from before it."""
        return self.archive.manifest["step"] is not None

    @property
    def models(self) -> list[SavedModel]:
        """Those that can go in."""
        return [one for one in self.training.models if one.has_training and not one.is_one_of_several]

    @property
    def names(self) -> set[str]:
        """Of those models, without the ones that are parts of others."""
        parts = [(one.names[0].text, one.places) for one in self.models]
        return {name for name, own in parts if not any(own < other for _, other in parts)}

    def begin_cell(self) -> None:
        """Starts a run of the failed cell, which gets the random numbers that it first had."""
        self.forget_what_went_in()
        settings.apply_random(self._settings_before)

    def forget_what_went_in(self) -> None:
        self._filled.clear()
        self._served.clear()
        self._accounted_for.clear()

    def living(self, **others: Any) -> Living:
        if self._trainers_model and (model := self._trainers_model()) is not None:
            others["model"] = model
        return living_in(self._program, **others)

    def put_in(self, living: Living, *, only_new: bool = False, with_random_state: bool = False) -> Outcome:
        """Puts the training into all that may take it. With `only_new`, what has had it in this run is left alone."""
        import torch

        try:
            with _quietly():
                # The user may have deleted the file since, and nothing may go in by halves.
                training = self.archive.training(verify=not only_new or self._has_new_pairs(living))
                outcome = self._put_in(training, living, only_new)
                if outcome.weights and with_random_state and (state := self.archive.settings_at_step()):
                    settings.apply_random(state)
                return outcome
        except (Unreadable, OSError, torch.OutOfMemoryError) as error:
            why = "the GPU has no room for it" if isinstance(error, torch.OutOfMemoryError) else f"of the save: {error}"
            return Outcome([f"None of the saved training went in, because {why}."], has_refused=True)

    def claim_for_trainer(self, model: Any) -> Pair | None:
        """Takes this model for the one that the saved trainer was training, unless their names show otherwise."""
        saved = next((one for one in self.models if one.is_trainers), None)
        living = next((one for one in self.living(given=model).models if one.value is model), None)
        if not (saved and living):
            return None
        names = set(own_names(living.names))
        is_named = not names.isdisjoint(saved.names)
        is_another = any(not names.isdisjoint(one.names) for one in self.training.models if one is not saved)
        if is_named or (saved.names[0].is_local and not is_another):
            self._trainers_model = weakref.ref(model)
            return Pair(saved, living)
        return None

    def has_gone_into(self, weights: list[Any]) -> bool:
        return not self._filled.isdisjoint(keys_of(weights))

    def rebuilt_model_of(self, optimizer: Any) -> str | None:
        """The name of the model that this optimizer trains, if that has a saved one's name but not its training."""
        weights = parameters_of(optimizer)
        pairs = self._pairs(self.training, self.living(optimizer=optimizer))
        return next((pair.name for pair in pairs if _trains(weights, pair.living) and self._is_new(pair.living)), None)

    def lines_on_folds(self) -> list[str]:
        names = {one.names[0].text for one in self.training.models if one.has_training and one.is_one_of_several}
        why = "the failed cell trained several models under that name, as folds do"
        return [f"No saved training goes into a new {listed(names)}, because {why}."] if names else []

    def lines_at_the_end(self, optimizer: Any | None) -> list[str]:
        """Lines on what has found no partner, as the wait ends with this optimizer's step."""
        trained = [one for one in self.models if one.is_cells_work]
        lines = []
        if names := {one.names[0].text for one in trained if one.places and not one.places & self._accounted_for}:
            lines.append(
                f"The saved training of {listed(names)} did not go in, because no model had that name in time."
            )
        elif trained and optimizer and (name := self._stranger_of(optimizer)):
            lines.append(f"`{name}` trains without any saved training, because no saved model had that name.")
        return lines

    def _stranger_of(self, optimizer: Any) -> str | None:
        """The name of the model that this optimizer trains, if no saved model is its partner."""
        weights = parameters_of(optimizer)
        if self.has_gone_into(weights):
            return None
        living = self.living(optimizer=optimizer)
        if any(_trains(weights, pair.living) for pair in self._pairs(self.training, living)):
            return None  # it was refused, and that has been said
        return next((one.names[0].text for one in living.models if _trains(weights, one)), None)

    def _pairs(self, training: Training, living: Living) -> list[Pair]:
        claimed = self._trainers_model and self._trainers_model()
        own = [one for one in living.models if one.value is claimed]
        pairs = [Pair(saved, one) for saved in training.models if saved.is_trainers for one in own]
        named = models.pairs_among(training.models, living.models)
        return pairs + [pair for pair in named if pair.living.value is not claimed]

    def _is_new(self, model: LivingModel) -> bool:
        return not self.has_gone_into(list(model.tensors.values()))

    def _has_new_pairs(self, living: Living) -> bool:
        is_new_optimizer = any(one.value not in self._served for one in living.optimizers)
        return is_new_optimizer or any(self._is_new(pair.living) for pair in self._pairs(self.training, living))

    def _put_in(self, training: Training, living: Living, only_new: bool) -> Outcome:
        """Decides everything and takes all the memory first, and only then writes."""
        pairs = self._pairs(training, living)
        self._accounted_for.update(*(pair.saved.places for pair in pairs))
        plans, refusals = models.planned(pairs, self._steps)
        sources = {id(transfer.target): transfer.source for plan in plans for transfer in plan.transfers}
        plans = [plan for plan in plans if not only_new or self._is_new(plan.pair.living)]
        weights = {id(transfer.target): transfer.target for plan in plans for transfer in plan.transfers}
        candidates = [one for one in living.optimizers if not only_new or self._needs_more(one, weights)]
        helpers = [plan for one in candidates if (plan := optimizers.planned(one, training.optimizers, sources))]

        names = self._fill_models(plans)
        remarks = [remark for plan in plans for remark in plan.remarks]
        for helper in helpers:
            helper.carry_out()
            moved = self._schedules.move(helper.living, helper.saved)
            names += [optimizers.name_of(helper.living, "optimizer")] if helper.fillings else []
            names += moved.names
            remarks += filter(None, [helper.remark, *moved.remarks])
        for scaler in living.scalers if sources else ():
            is_late = only_new and (scalers.is_in_use(scaler) or scaler.value in self._served)
            if not is_late and scalers.fill(scaler, training.scalers):
                names.append(optimizers.name_of(scaler, "scaler"))
        for one in (*living.optimizers, *living.scalers):
            self._served.update(helper.value for helper in (one, *one.schedulers))

        went_in = [f"The saved training went into {', '.join(dict.fromkeys(names))}."] if names else []
        return Outcome(
            list(dict.fromkeys([*went_in, *remarks, *map(str, refusals)])),
            has_refused=bool(refusals),
            weights=tuple(weights.values()),
            cells_work=tuple(key for plan in plans if plan.pair.saved.is_cells_work for key in plan.storages),
            optimizers=tuple(helper.living.value for helper in helpers if helper.fillings),
        )

    def _fill_models(self, plans: list[Plan]) -> list[str]:
        """Returns what to call each that is no part of another."""
        import torch

        names = []
        for plan in plans:  # the largest first, so that a part ends with its own count of steps
            for transfer in plan.transfers:
                transfer.carry_out()
            steps = plan.pair.saved.steps
            self._filled.update(plan.storages)
            self._steps.credit(dict.fromkeys(plan.storages, steps))
            if not any(models.is_part_of(plan.pair.living, other.pair.living) for other in plans):
                names.append(f"`{plan.pair.name}`" + (f" (from step {steps:,})" if steps else ""))
        torch.clear_autocast_cache()
        return names

    def _needs_more(self, optimizer: LivingHelper, new_weights: dict[int, Any]) -> bool:
        is_served = all(one.value in self._served for one in (optimizer, *optimizer.schedulers))
        return not (is_served and new_weights.keys().isdisjoint(map(id, parameters_of(optimizer.value))))


def _trains(weights: list[Any], model: LivingModel) -> bool:
    return not model.ids.isdisjoint(map(id, weights))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A context in which our tensors are ordinary ones, whatever the forward pass around it has switched on."""
    import torch

    with undisturbed(), torch.inference_mode(False), torch.no_grad():
        yield
