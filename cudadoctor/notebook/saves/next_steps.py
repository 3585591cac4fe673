"""The steps that lead from a failure to training that runs: make the fix, restart, and run all cells."""

from __future__ import annotations

from ...archive import Contents
from ...moment import Library
from ...render import markup
from ...render.markup import Markup
from ...report import Finding
from ...saves import usual_argument
from .. import front_ends
from ..front_ends import FrontEnd

_LOAD = "`%load_ext cudadoctor`"
_RUN_ALL = "Run all your cells."


def at_the_failure(
    finding: Finding | None, front_end: FrontEnd, contents: Contents | None, how: str | None, is_by_itself: bool
) -> Markup:
    """`how` is what brings the save back, as the end of a sentence that begins with "run". None if nothing can.

    That `is_by_itself` if the user restarts with our button or command.
    """
    edit = markup.sentence(_edit(finding))
    restart = markup.sentence(f"To restart, {front_end.restart}.")
    if not (contents and how):
        return _numbered([edit, restart])
    if not contents.failure:
        return _numbered([edit, restart, markup.sentence(f"Run {_LOAD} and {how}.")])
    edit = markup.join(edit, *_edits_to_go_on(contents))
    if front_end is front_ends.BATCH:
        return _numbered([edit, markup.sentence(f"In the first cell, after {_LOAD}, put {how}."), restart])
    if not is_by_itself:
        return _numbered([edit, restart, markup.sentence(f"Run {_LOAD} and {how}."), markup.sentence(_RUN_ALL)])
    if front_end.relaunches and front_end.has_buttons:
        restart = markup.sentence("Press the restart button below, or run `%cudadoctor restart`.")
    else:
        restart = markup.sentence(f"Run `%cudadoctor restart`, and then {front_end.restart}.")
    steps = _numbered([edit, restart, markup.sentence(f"{_RUN_ALL} Training goes on from where it was.")])
    return markup.join(steps, markup.aside(f"If you restart in another way, first run {_LOAD} and {how}."))


def at_loading(contents: Contents, how: str) -> Markup:
    return markup.join(markup.sentence(f"To go on, run {how}, and then all your cells."), *_edits_to_go_on(contents))


def _numbered(steps: list[Markup]) -> Markup:
    return markup.join(markup.sentence("", lead="Next:"), markup.numbered(steps))


def _edit(finding: Finding | None) -> str:
    if not (finding and finding.fix):
        return "Fix the error in your code or your data."
    return "If the guess above is right, make that edit." if finding.guess else "Make the edit above."


def _edits_to_go_on(contents: Contents) -> list[Markup]:
    """What makes a trainer, or a loop in a `.py` file, go on from its own step."""
    if not contents.trainer and contents.failure and (edit := contents.failure["edit"]):
        place, line = edit
        text = f"In `{place}`, use this line, with `import cudadoctor` at the top. It can stay there:"
        return [markup.join(markup.sentence(text), markup.code(line))]
    if not (trainer := contents.trainer):
        return []
    library = Library(trainer["library"])
    method = "fit" if library is Library.LIGHTNING else "train"
    if call := trainer["call"]:
        lead = markup.sentence(f"Replace your call of `{method}` with these lines, which can stay there:")
        return [markup.join(lead, markup.code(f"import cudadoctor\n{call}"))]
    return [markup.sentence(f"Add `import cudadoctor`, and pass `{usual_argument(library)}` to `{method}`.")]
