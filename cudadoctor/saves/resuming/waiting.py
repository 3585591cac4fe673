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
from ...moment.weights import Stored
from ...program import Program
from ...words import listed
from ..save import Save
from ..stored import tensor_of
from . import models, optimizers
from .models import Pair
from .schedulers import Schedules


class Outcome(NamedTuple):
    """What has come of one attempt to put the training in."""

    lines: list[str]
    """One for what went in, and one for each other decision."""
    weights: list[Any]
    """The living tensors that have been given their saved values."""
    cells_work: list[Key]
    """The storages of those that the failed cell had trained or changed."""
    has_refused: bool = False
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
        parts = [(one.names[0].text, _identities(one)) for one in self.models]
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
            return Outcome([f"None of the saved training went in, because {why}."], [], [], has_refused=True)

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
        weights = set(map(id, parameters_of(optimizer)))
        pairs = self._pairs(self.training, self.living(optimizer=optimizer))
        trained = (pair for pair in pairs if not weights.isdisjoint(map(id, pair.living.tensors.values())))
        return next((pair.name for pair in trained if not self.has_gone_into([*pair.living.tensors.values()])), None)

    def lines_on_folds(self) -> list[str]:
        names = {one.names[0].text for one in self.training.models if one.has_training and one.is_one_of_several}
        why = "the failed cell trained several models under that name, as folds do"
        return [f"No saved training goes into a new {listed(names)}, because {why}."] if names else []

    def lines_on_the_unused(self) -> list[str]:
        """A line on the failed cell's training that found no model."""
        unused = [one for one in self.models if one.is_cells_work and not _identities(one) & self._accounted_for]
        if names := {one.names[0].text for one in unused if not one.lacks}:
            return [f"The saved training of {listed(names)} did not go in, because no model had that name in time."]
        return []

    def _pairs(self, training: Training, living: Living) -> list[Pair]:
        claimed = self._trainers_model and self._trainers_model()
        others = [one for one in living.models if one.value is not claimed]
        own = [one for one in living.models if one.value is claimed]
        pairs = [Pair(saved, one) for saved in training.models if saved.is_trainers for one in own]
        return pairs + list(models.pairs_among(training.models, others))

    def _is_new(self, model: LivingModel) -> bool:
        return not self.has_gone_into(list(model.tensors.values()))

    def _has_new_pairs(self, living: Living) -> bool:
        is_new_optimizer = any(one.value not in self._served for one in living.optimizers)
        return is_new_optimizer or any(self._is_new(pair.living) for pair in self._pairs(self.training, living))

    def _put_in(self, training: Training, living: Living, only_new: bool) -> Outcome:
        import torch

        pairs = self._pairs(training, living)
        plans, refusals = models.planned(pairs, self._steps)
        self._accounted_for.update(*(_identities(pair.saved) for pair in pairs))
        sources = {id(transfer.target): transfer.source for plan in plans for transfer in plan.transfers}
        new = [plan for plan in plans if not only_new or self._is_new(plan.pair.living)]
        weights = {id(transfer.target): transfer for plan in new for transfer in plan.transfers}
        helpers = [
            helper
            for optimizer in living.optimizers
            if (helper := self._plan_for(optimizer, training, sources, weights if only_new else None))
        ]

        for transfer in weights.values():
            transfer.carry_out()
        torch.clear_autocast_cache()
        names: list[str] = []
        remarks = [remark for plan in new for remark in plan.remarks]
        cells_work = []
        for plan in reversed(new):  # a part may have had fewer steps than the whole
            saved = plan.pair.saved
            keys = keys_of([transfer.target for transfer in plan.transfers])
            self._filled.update(keys)
            self._steps.credit(dict.fromkeys(keys, saved.steps))
            cells_work += keys if saved.is_cells_work else []
            if not any(models.is_part_of(plan.pair, other.pair) for other in new):
                names.insert(0, f"`{plan.pair.name}`" + (f" (from step {saved.steps:,})" if saved.steps else ""))
        for helper in helpers:
            helper.carry_out()
            moved = self._schedules.move(helper.living, helper.saved)
            names += [optimizers.name_of(helper.living, "optimizer")] if helper.fillings else []
            names += moved.names
            remarks += filter(None, [helper.remark, *moved.remarks])
        self._served.update(one.value for one in living.optimizers)
        self._served.update(scheduler.value for one in living.optimizers for scheduler in one.schedulers)
        if plans:
            names += self._fill_scalers(training, living, only_new)
        went_in = [f"The saved training went into {', '.join(dict.fromkeys(names))}."] if names else []
        lines = list(dict.fromkeys([*went_in, *remarks, *map(str, refusals)]))
        filled = tuple(helper.living.value for helper in helpers if helper.fillings)
        return Outcome(lines, [transfer.target for transfer in weights.values()], cells_work, bool(refusals), filled)

    def _plan_for(
        self, optimizer: LivingHelper, training: Training, sources: dict[int, Stored], new: dict[int, Any] | None
    ) -> optimizers.Plan | None:
        """With `new`, the ids of some weights, it is None for an optimizer that has had all it needs."""
        is_served = all(one.value in self._served for one in (optimizer, *optimizer.schedulers))
        if new is not None and is_served and new.keys().isdisjoint(map(id, parameters_of(optimizer.value))):
            return None
        return optimizers.planned(optimizer, training.optimizers, sources)

    def _fill_scalers(self, training: Training, living: Living, only_new: bool) -> list[str]:
        names = []
        for scaler in living.scalers:
            named = [one for one in training.scalers if not set(one.names).isdisjoint(scaler.names)]
            candidates = named or training.scalers
            # One that has scaled a loss in this run is in the middle of a step.
            is_in_use = only_new and scaler.value._scale is not None
            if len(candidates) == 1 and scaler.value.is_enabled() and not is_in_use:
                [saved] = candidates
                scale, count = (tensor_of(one).item() for one in (saved.scale, saved.growth_tracker))
                scaler.value.load_state_dict(scaler.value.state_dict() | {"scale": scale, "_growth_tracker": count})
                names += [] if only_new and scaler.value in self._served else [optimizers.name_of(scaler, "scaler")]
                self._served.add(scaler.value)
        return names


def _identities(model: SavedModel) -> set[tuple[Any, ...]]:
    """What stands for its tensors, in any reading of the file."""
    return {(one.block.start, one.offset) for one in model.tensors.values() if one}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A context in which our tensors are ordinary ones, whatever the forward pass around it has switched on."""
    import torch

    with undisturbed(), torch.inference_mode(False), torch.no_grad():
        yield
