"""What is said as training is resumed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...archive import Contents, contents_of
from ...moment import Library
from ...render import markup
from ...render.markup import NOTHING, Markup
from ...saves import usual_argument
from ...words import counted, listed
from . import next_steps, restore_cards

if TYPE_CHECKING:
    from ...saves import Outcome, Restored, Waiting

_HERE = "`%cudadoctor resume --here`"
_DROP = "To drop that training, run `%cudadoctor resume --drop`."
_GUARD = "With `%cudadoctor guard on`, a second bad value gives a normal error, and needs no restart."
_LOOP_STARTS_AGAIN = (
    "Your loop starts again at its first line. So a line such as `scores = []` or `best = float('inf')` loses what "
    "it had, unless you skip that line."
)
_OUTRUNS = (
    "The learning rate goes on from its place, so shorten the loop by what is done. A loop from 0 outruns the "
    "schedule: a linear one then trains at a rate of 0, and a cosine climbs again."
)


def resumed_card(restored: Restored, outcome: Outcome, waiting: Waiting, about: list[Markup], is_here: bool) -> Markup:
    """`is_here` if the failed cell is the one that is running."""
    contents = contents_of(waiting.archive)
    clashes = restored.clashes
    explained = {*clashes.theirs, *clashes.sharing} - set(restored.given_later)
    rows = [row for row in restored.variables if row.name not in explained]
    missing = [row for row in rows if not row.restored]
    sentences = [
        *_on_variables(restored),
        *restored.notes,
        *outcome.lines,
        *_on_waiting(waiting, contents, is_here),
        *_on_the_loop(waiting, contents),
    ]
    return markup.box(
        markup.UNSURE if missing or outcome.has_refused else markup.GOOD,
        markup.heading(restore_cards.how_many(len(restored.names), len(missing))),
        *about,
        *map(markup.sentence, sentences),
        restore_cards.variables_table(rows, waiting.archive, most_open=0),
        markup.sentence("If you need one that did not come back, run the cell that creates it.")
        if missing
        else NOTHING,
        next_steps.after_resume(contents) if contents.failure and not is_here else NOTHING,
        markup.aside(_GUARD) if contents.failure and not is_here else NOTHING,
    )


def trains_elsewhere(model: str, waiting: Waiting) -> str:
    when = f" That goes in when {cell} runs again." if (cell := _cell(waiting)) else ""
    return (
        f"`{model}` is training here without the saved training.{when} If this is the cell that should get it, "
        f"interrupt it, put {_HERE} at its top, build the model again, and run it."
    )


def not_in_this_cell(waiting: Waiting) -> str:
    cell = _cell(waiting) or "another cell"
    return (
        f"This trainer starts from its first step, because the saved training is for {cell}. "
        f"If this is that cell, put {_HERE} at its top."
    )


def trainer_counts_anew(waiting: Waiting) -> list[str]:
    if not (trainer := waiting.archive.manifest["trainer"]):
        return []
    argument = usual_argument(Library(trainer["library"]))
    return [f"Your trainer counts its steps from 0 again, and will outrun its schedule. Pass it `{argument}`."]


def could_not(error: Exception) -> str:
    return (
        f"Could not put the saved training in ({error!r}). Your save is as it was. "
        "`%cudadoctor export FOLDER --latest` writes its weights as files."
    )


def _cell(waiting: Waiting) -> str | None:
    failure = waiting.archive.manifest["failure"]
    return next_steps.failed_cell(failure) if failure else None


def _on_variables(restored: Restored) -> list[str]:
    clashes = restored.clashes
    sentences = []
    if given := restored.given_later:
        sentences.append(
            f"You gave {listed(given)} a new value after the failure, and that value is kept. "
            "Check that you did not set it only to look for the error."
        )
    if theirs := set(clashes.theirs) - set(given):
        sentences.append(f"What you have defined since the restart stays as it is: {listed(theirs)}.")
    if clashes.sharing:
        others = listed({name for names in clashes.sharing.values() for name in names}, 4)
        sentences.append(
            f"Run the cell that creates {listed(clashes.sharing)} again. The saved one stayed away, "
            f"because it is tied to the old {others}."
        )
    if stale := {name: held for name, held in clashes.stale.items() if name in restored.names}:
        others = listed({name for names in stale.values() for name in names}, 4)
        sentences.append(f"The old {others} is still inside {listed(stale)}, until you run the cell that creates that.")
    return sentences


def _on_waiting(waiting: Waiting, contents: Contents, is_here: bool) -> list[str]:
    sentences = waiting.lines_on_folds()
    if waiting.models:
        names = listed(waiting.names, 4)
        if is_here:
            when = "as this cell starts to train"
        elif cell := _cell(waiting):
            when = f"when {cell} runs again"
        else:
            when = f"in the cell that has {_HERE} at its top"
        sentences.append(f"If you build {names} again, the saved training goes into the new one {when}. {_DROP}")
    if contents.has_diverged:
        sentences.append("Later weights had NaN or infinity in them, so these may be about to diverge too.")
    most = max((one.steps for one in waiting.training.models), default=0)
    if contents.step is not None and contents.steps > most:
        sentences.append(
            f"Before the failed cell built it again, a model had had {counted(contents.steps, 'step')}. "
            "`%cudadoctor export FOLDER` writes those weights."
        )
    return sentences


def _on_the_loop(waiting: Waiting, contents: Contents) -> list[str]:
    failure = contents.failure
    if not failure or contents.trainer:
        return []
    at_step, at_failure = (_position(one) for one in (waiting.archive.manifest["position"], failure["position"]))
    if contents.step is not None:
        sentences = [f"The weights are from step {contents.step:,}" + (f", at {at_step}." if at_step else ".")]
    elif failure["has_trained"]:
        sentences = ["The weights are from before the failed cell, which ended before its first checkpoint."]
    else:
        sentences = []
    if at_failure:
        sentences.append(f"The cell failed at {at_failure}, and your plain variables are from then.")
    if not (at_failure or contents.step is not None):
        return sentences
    has_schedule = contents.step is not None and any(one.schedulers for one in waiting.training.optimizers)
    return [" ".join(sentences), _LOOP_STARTS_AGAIN, *([_OUTRUNS] if has_schedule else [])]


def _position(position: dict[str, float]) -> str:
    return ", ".join(f"`{name} = {value}`" for name, value in position.items())
