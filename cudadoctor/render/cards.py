"""A report as a card: the answer first, then why, with the rest folded away."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ..program import short_path
from ..report import Census, Finding, Report, Step
from ..words import counted, number_text
from . import figures, markup, tables
from .markup import NOTHING, Markup
from .wording import caveats_of, coverage_lines, what_was_checked

_RUN_AGAIN = markup.sentence("Then run that cell again, and the cells after it.")
_RESTART = markup.sentence("Then run `%cudadoctor restart`, which says how to go on.")


def diagnosis(
    finding: Finding, *more_details: Markup, then: Markup = _RUN_AGAIN, read: Markup = NOTHING, has_rows: bool = True
) -> Markup:
    """`then` says what to do once a cell has been edited, and `read` what was found in the rest of the data."""
    parts = [markup.heading(finding.headline)]
    if finding.line:
        parts += [markup.aside(f"In {finding.where or 'your code'}:"), markup.code(finding.line)]
    if inner := finding.innermost:
        place = f"{short_path(inner['file'])}, line {inner['lineno']}"
        parts += [markup.aside(f"That line led to {place}:"), markup.code(inner["line"] or "")]
    parts += [
        _sentences(finding.main_notes),
        figures.picture(finding.picture),
        figures.histogram(finding),
        _trail("Where the limit came from:", finding.limit_trail),
        _trail("Where the value came from:", finding.value_trail),
        markup.sentence(" ".join(finding.comparisons), lead="To compare:") if finding.comparisons else NOTHING,
        read,
        _advice(finding, then),
    ]
    details = markup.join(
        _sentences(finding.minor_notes),
        tables.of_elements(finding).first_page() if has_rows and finding.has_table else NOTHING,
        _value_counts(finding.census),
        *more_details,
    )
    return markup.join(*parts, markup.folded("Details", details) if details.html else NOTHING)


def _sentences(notes: list[str]) -> Markup:
    return markup.sentence(". ".join(notes) + ".") if notes else NOTHING


def _trail(title: str, steps: list[Step]) -> Markup:
    items = [markup.quotation(step.text, step.where, line) for step, line in with_new_lines(steps)]
    return markup.join(markup.sentence("", lead=title), markup.indented(*items)) if steps else NOTHING


def with_new_lines(steps: list[Step]) -> Iterator[tuple[Step, str | None]]:
    """Each step with its line, unless the step before it has just shown that."""
    for before, step in zip([None, *steps], steps):
        is_shown = before is not None and (before.line, before.where) == (step.line, step.where)
        yield step, None if is_shown else step.line


def _coverage(report: Report) -> Markup:
    return markup.join(*(markup.sentence(text, lead) for lead, text in coverage_lines(report)))


def _value_counts(census: Census | None) -> Markup:
    counts = [[number_text(one["value"]), f"{one['count']:,}"] for one in census.values] if census else []
    title = "How often each value occurs in the dataset"
    return markup.folded(title, markup.grid(["value", "times"], counts)) if counts else NOTHING


def _advice(finding: Finding, then: Markup) -> Markup:
    if not finding.explanation:
        return NOTHING
    why, fix = markup.sentence(finding.explanation, lead="A guess at why:" if finding.guess else "Why:"), finding.fix
    if not fix:
        return why
    return markup.join(
        why,
        markup.sentence(f"in {fix.where}, replace", lead="If so," if finding.guess else "Fix:"),
        markup.code(fix.line),
        markup.sentence("with"),
        markup.code(fix.code),
        NOTHING if fix.file else then,
    )


def first_rows(report: Report, is_kept: bool) -> Markup:
    """The start of the table, which needs no kernel. `is_kept` if the rest can be had after a restart."""
    listing = next(iter(tables.listings(report)), None)
    if not listing:
        return NOTHING
    has_more = is_kept and len(listing.rows) > tables.PAGE_ROWS
    rest = markup.aside("`%cudadoctor show` lists them all, also after the restart.") if has_more else NOTHING
    return markup.box(markup.PLAIN, listing.first_page(), rest, slim=True)


def to_share(report: Report) -> Markup:
    how = markup.aside("It has lines of your code, so read it first. `%cudadoctor share` prints the same.")
    return markup.folded(
        "Copy this diagnosis, to ask for help", how._replace(text=""), markup.copyable(report.to_markdown())
    )


def so_far(report: Report) -> Markup:
    """What is known while the replay goes on."""
    if report.findings:
        return markup.box(markup.BAD, diagnosis(report.findings[0], then=_then(report)))
    return markup.notice(f"{report.summary}.")


def report_card(report: Report, then: Markup | None = None, above: Finding | None = None) -> Markup:
    """The card that goes with a table. `then` replaces what it says to do after the fix.

    It does not repeat the limit's trail of a finding that stands just `above` it.
    """
    then = _then(report) if then is None else then
    if report.findings:
        finding, *others = report.findings
        if any(one.picture for one in report.bad_samples):  # the table has those
            finding = dataclasses.replace(finding, picture=None)
        if above and above.limit_trail == finding.limit_trail:
            finding = dataclasses.replace(finding, limit_trail=[])
        first = diagnosis(finding, then=then, read=_coverage(report), has_rows=tables.lists_samples(report))
        rest = (markup.folded(f"Also: {one.headline}", diagnosis(one, then=then)) for one in others)
        tone, answer = markup.BAD, markup.join(first, *rest)
    elif report.verdict == "clean":
        tone, answer = markup.GOOD if report.exact else markup.UNSURE, markup.heading(report.summary or "")
    else:
        heading = markup.heading("The replay could not tell" if report.source == "replay" else "No bad value is known")
        tone, answer = markup.UNSURE, markup.join(heading, markup.sentence(report.summary or ""))
    checked = what_was_checked(report) if report.source == "replay" and not report.findings else ""
    sentences = map(markup.sentence, filter(None, [checked, *report.notes]))
    read = NOTHING if report.findings else _coverage(report)
    foot = _about_the_replay(report) if report.source == "replay" else markup.bullets(caveats_of(report))
    share = NOTHING if report.verdict == "clean" else to_share(report)
    return markup.box(tone, answer, read, *sentences, markup.divider(), foot, share)


def _then(report: Report) -> Markup:
    return _RESTART if report.context == "corrupted" else _RUN_AGAIN


def _about_the_replay(report: Report) -> Markup:
    """The foot of the card. Caveats are folded only under a finding that nothing contradicts."""
    start, caveats = f"Replayed on the CPU, from {report.started_from}.", caveats_of(report)
    if report.matches_recorder:
        start += " The GPU failed on this same value."
    if not caveats:
        return markup.aside(start)
    title = f"It may differ from a GPU run in {counted(len(caveats), 'way')}"
    if report.findings and report.matches_recorder is not False:
        return markup.join(markup.aside(start), markup.folded(title, markup.bullets(caveats)))
    return markup.join(markup.aside(f"{start} {title}:"), markup.bullets(caveats))
