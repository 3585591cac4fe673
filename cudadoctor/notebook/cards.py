"""What is said about a report: the answer first, then the user's line, the circumstances and the help."""

from __future__ import annotations

from ..report import Census, Finding, Report, counted, number_text
from . import page
from .page import NOTHING, Block
from .table import static_table


def diagnosis(finding: Finding) -> Block:
    blocks = [page.heading(finding.headline)]
    if finding.line:
        blocks += [page.aside(f"In {finding.where or 'your code'}:"), page.code(finding.line)]
    if inner := finding.innermost:
        blocks += [page.aside(f"Which led to {inner['file']}, line {inner['lineno']}:"), page.code(inner["line"] or "")]
    if finding.notes:
        blocks.append(page.sentence(". ".join(finding.notes) + "."))
    if finding.census:
        blocks.append(_census(finding.census))
    blocks += [page.histogram(finding.histogram), _help(finding)]
    return page.stack(*blocks, static_table(finding) if finding.elements and not finding.message else NOTHING)


def _census(census: Census) -> Block:
    more = " Add `--all` to `%%cudacheck` to find them all." if census.has_more else ""
    counts = [[number_text(one["value"]), f"{one['count']:,}"] for one in census.values]
    return page.stack(
        page.sentence(f"{census}{more}", lead="In the whole dataset:" if census.is_complete else "So far:"),
        page.folded("How often each value occurs", page.grid(["value", "times"], counts)) if counts else NOTHING,
    )


def so_far(report: Report) -> Block:
    """While the replay goes on."""
    return page.box(page.BAD, diagnosis(report.findings[0])) if report.findings else page.notice(f"{report.summary}.")


def _help(finding: Finding) -> Block:
    if not finding.hint:
        return NOTHING
    fix = finding.fix
    text = finding.hint.removesuffix(f" Fix: `{fix.code}`") if fix else finding.hint
    explanation = page.sentence(text, lead="A guess at why:" if finding.guess else "Why:")
    if not fix:
        return explanation
    return page.stack(
        explanation,
        page.sentence(f"in {fix.where}, replace", lead="If so," if finding.guess else "Fix:"),
        page.code(fix.line),
        page.sentence("with"),
        page.code(fix.code),
        page.sentence("Then run that cell again, and the cells after it."),
    )


def replay_card(report: Report) -> Block:
    caveats = [caveat for caveat in report.caveats if caveat != report.summary]
    about = []
    if report.matches_recorder:
        about.append("It found the same value as the recorder.")
    if caveats:
        about.append("It is not exactly the GPU run:")
    if report.findings:
        tone, answer = page.BAD, diagnosis(report.findings[0])
        answer = page.stack(
            answer, *(page.folded(f"Also: {one.headline}", diagnosis(one)) for one in report.findings[1:])
        )
    elif report.verdict == "clean":
        tone = page.GOOD if report.exact else page.UNSURE
        answer = page.stack(page.heading(report.summary or ""), page.sentence(_checked(report)))
    else:
        tone, answer = page.UNSURE, page.stack(page.heading("No verdict"), page.sentence(report.summary or ""))
        answer = page.stack(
            answer, page.sentence(f"Checked until then: {calls}.") if (calls := _calls(report)) else NOTHING
        )
    return page.box(
        tone,
        answer,
        *(page.sentence(note) for note in report.notes),
        page.divider(),
        page.aside(" ".join([f"Replayed on the CPU, from {report.started_from}.", *about])),
        page.bullets(caveats),
    )


def _checked(report: Report) -> str:
    if calls := _calls(report):
        return f"The cell ran to its end. Checked: {calls}."
    return "The cell ran to its end, and called no operation that CUDA checks."


def _calls(report: Report) -> str:
    return ", ".join(f"`{name}` ({counted(count, 'call')})" for name, count in report.checked.items() if count)
