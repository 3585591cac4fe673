"""A report as a card: the answer first, then why, with the rest folded away."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..program import short_path
from ..report import EXTRA_COLUMNS, BadSample, Census, Finding, Report, Step
from ..words import counted, number_text
from . import markup
from .markup import NOTHING, Markup
from .wording import caveats_of, coverage_lines, what_was_checked

PAGE_ROWS = 10
_MOST_VALUES = 4
_RUN_AGAIN = markup.sentence("Then run that cell again, and the cells after it.")
_RESTART = markup.sentence("Then run `%cudadoctor restart`, which says how to go on.")


def diagnosis(finding: Finding, *more_details: Markup, then: Markup = _RUN_AGAIN, read: Markup = NOTHING) -> Markup:
    """`then` says what to do once a cell has been edited, and `read` what was found in the rest of the data."""
    parts = [markup.heading(finding.headline)]
    if finding.line:
        parts += [markup.aside(f"In {finding.where or 'your code'}:"), markup.code(finding.line)]
    if inner := finding.innermost:
        place = f"{short_path(inner['file'])}, line {inner['lineno']}"
        parts += [markup.aside(f"That line led to {place}:"), markup.code(inner["line"] or "")]
    parts += [
        _sentences(finding.main_notes),
        _trail("Where the limit came from:", finding.limit_trail),
        _trail("Where the value came from:", finding.value_trail),
        markup.sentence(" ".join(finding.comparisons), lead="To compare:") if finding.comparisons else NOTHING,
        read,
        _advice(finding, then),
    ]
    details = markup.join(
        _sentences(finding.minor_notes),
        markup.histogram(finding.histogram),
        first_rows(finding),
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


def first_rows(finding: Finding) -> Markup:
    """The start of the table of bad values, which needs no widget."""
    if not finding.has_table:
        return NOTHING
    shown = finding.rows[:PAGE_ROWS]
    share = "" if len(shown) == finding.row_count else f" ({len(shown)} of {finding.row_count:,})"
    return markup.join(markup.aside(f"Bad values{share}:"), bad_values(finding, shown))


def bad_values(finding: Finding, rows: list[dict[str, Any]]) -> Markup:
    extra = [key for key in EXTRA_COLUMNS if any(_text(row.get(key)) for row in rows)]
    cells = [
        [_text(row["position"]), number_text(row["value"]), finding.valid_text, *(_text(row.get(key)) for key in extra)]
        for row in rows
    ]
    return markup.grid(["position", "value", "valid range", *extra], cells)


def bad_samples(samples: list[BadSample]) -> Markup:
    """A table with a row for each sample."""
    columns = {
        "sample": list(map(_sample_text, samples)),
        "about": [one.about or "" for one in samples],
        "values": list(map(_values_text, samples)),
        "count": [f"{one.count:,}" for one in samples],
        "split": [one.split for one in samples] if len({one.split for one in samples}) > 1 else [],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return markup.grid(list(columns), zip(*columns.values()))


def _sample_text(sample: BadSample) -> str:
    return sample.sample or ("" if sample.index is None else f"item {sample.index} of {sample.dataset}")


def _values_text(sample: BadSample) -> str:
    more = ", …" if len(sample.values) > _MOST_VALUES else ""
    return ", ".join(map(number_text, sample.values[:_MOST_VALUES])) + more


def _text(value: Any) -> str:
    return "" if value is None else str(value)


def so_far(report: Report) -> Markup:
    """What is known while the replay goes on."""
    if report.findings:
        return markup.box(markup.BAD, diagnosis(report.findings[0], then=_then(report)))
    return markup.notice(f"{report.summary}.")


def replay_card(report: Report) -> Markup:
    if report.findings:
        others = (
            markup.folded(f"Also: {one.headline}", diagnosis(one, then=_then(report))) for one in report.findings[1:]
        )
        first = diagnosis(report.findings[0], then=_then(report), read=_coverage(report))
        tone, answer = markup.BAD, markup.join(first, *others)
    elif report.verdict == "clean":
        tone, answer = markup.GOOD if report.exact else markup.UNSURE, markup.heading(report.summary or "")
    else:
        heading = markup.heading("The replay could not tell")
        tone, answer = markup.UNSURE, markup.join(heading, markup.sentence(report.summary or ""))
    checked = "" if report.findings else what_was_checked(report)
    sentences = map(markup.sentence, filter(None, [checked, *report.notes]))
    read = NOTHING if report.findings else _coverage(report)
    return markup.box(tone, answer, read, *sentences, markup.divider(), _about_the_replay(report))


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
