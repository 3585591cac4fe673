"""The one numbered list that leads from a failure to training that runs. Each card shows what is left of it."""

from __future__ import annotations

from typing import NamedTuple

from ...archive import Contents, Failure
from ...moment import Library
from ...render import markup
from ...render.markup import Markup
from ...report import Finding
from ...saves import usual_argument
from .. import front_ends
from ..front_ends import FrontEnd

_LOAD = "`%load_ext cudadoctor`"
_BEFORE_THE_RESTART = 2  # the edit, and the restart itself


class _Rest(NamedTuple):
    """The steps after the restart."""

    to_resume: list[Markup]
    after_resume: list[Markup]


def at_the_failure(finding: Finding | None, front_end: FrontEnd, contents: Contents | None, how: str | None) -> Markup:
    """`how` is what brings the save back, as the end of a sentence that begins with "run". None if nothing can."""
    edit = markup.sentence(_edit(finding))
    restart = markup.sentence(f"To restart, {front_end.restart}.")
    if not (contents and how):
        return _numbered([edit, restart])
    if not contents.failure:
        return _numbered([edit, restart, markup.sentence(f"Run {_LOAD} and {how}.")])
    if front_end is front_ends.BATCH:
        first_cell = markup.sentence(f"In the first cell, after {_LOAD}, put {how}.")
        return _numbered([edit, first_cell, *_call(contents), restart])
    rest = _rest(contents, how, is_loaded=False)
    return _numbered([edit, restart, *rest.to_resume, *rest.after_resume])


def at_loading(contents: Contents, how: str) -> Markup:
    rest = _rest(contents, how, is_loaded=True)
    return _numbered([*rest.to_resume, *rest.after_resume], done=_BEFORE_THE_RESTART)


def after_resume(contents: Contents) -> Markup:
    rest = _rest(contents, "", is_loaded=True)
    return _numbered(rest.after_resume, done=_BEFORE_THE_RESTART + len(rest.to_resume))


def failed_cell(failure: Failure) -> str:
    """Its number is that of the old kernel, which the page shows until the cell runs again."""
    return "the cell that failed" + (f" (it was {failure['name']})" if failure["name"][-1].isdigit() else "")


def _numbered(steps: list[Markup], done: int = 0) -> Markup:
    return markup.join(markup.sentence("", lead="Next:"), markup.numbered(steps, first=done + 1))


def _edit(finding: Finding | None) -> str:
    if not (finding and finding.fix):
        return "Fix the error in your code or your data."
    return "If the guess above is right, make that edit." if finding.guess else "Make the edit above."


def _rest(contents: Contents, how: str, is_loaded: bool) -> _Rest:
    assert contents.failure
    cell = failed_cell(contents.failure)
    load = "" if is_loaded else f"{_LOAD} and "
    if contents.failure["fills_the_card"]:  # a restored model and its rebuilt twin would be on the GPU together
        earlier = markup.sentence(f"Run {load}all your cells above {cell}.")
        resume = markup.sentence(f"In a new cell, run {how}.")
        return _Rest([earlier, resume], [*_call(contents), markup.sentence(f"Run {cell}.")])
    run = markup.sentence(f"Run your cells in order, from the first one that you edited to {cell}.")
    return _Rest([markup.sentence(f"In a new cell, run {load}{how}.")], [*_call(contents), run])


def _call(contents: Contents) -> list[Markup]:
    """The step that makes a trainer go on from its own step, if one was running."""
    if not (trainer := contents.trainer):
        return []
    library = Library(trainer["library"])
    method = "fit" if library is Library.LIGHTNING else "train"
    if call := trainer["call"]:
        lead = markup.sentence(f"Replace your call of `{method}` with these lines, which can stay there:")
        return [markup.join(lead, markup.code(f"import cudadoctor\n{call}"))]
    return [markup.sentence(f"Add `import cudadoctor`, and pass `{usual_argument(library)}` to `{method}`.")]
