"""What is said about a report: the answer first, then the user's line, the circumstances and the help."""

from __future__ import annotations

from ..report import Finding, Report, counted
from . import page
from .page import NOTHING, Block
from .table import static_table


def diagnosis(finding: Finding) -> Block:
    blocks = [page.heading(finding.headline)]
    if finding.line:
        blocks += [page.aside(f"In {finding.where or 'your code'}:"), page.code(finding.line)]
    if finding.notes:
        blocks.append(page.sentence(". ".join(finding.notes) + "."))
    blocks += [page.histogram(finding.histogram), _help(finding)]
    return page.stack(*blocks, static_table(finding) if finding.elements and not finding.message else NOTHING)


def _help(finding: Finding) -> Block:
    if not finding.hint:
        return NOTHING
    fix = finding.fix
    text = finding.hint.removesuffix(f" Fix: `{fix.code}`") if fix else finding.hint
    explanation = page.sentence(text, lead="A guess at why:" if finding.guess else "Why:")
    if not fix:
        return explanation
    line = "that line" if fix.line == finding.line else f"`{fix.line}`"
    how = f"replace {line} with" if fix.replaces else f"add this above {line}"
    lead = "If so," if finding.guess else "Fix:"
    return page.stack(explanation, page.sentence(how, lead=lead), page.code(fix.code))


def replay_card(report: Report) -> Block:
    caveats = [caveat for caveat in report.caveats if caveat != report.summary]
    about = []
    if report.matches_recorder is not None:
        about.append(
            f"It found {'the same value as' if report.matches_recorder else 'something other than'} the recorder."
        )
    if caveats:
        about.append("It is not exactly the GPU run:")
    if report.findings:
        tone, answer = page.BAD, diagnosis(report.findings[0])
    elif report.verdict == "clean":
        tone = page.GOOD if report.exact else page.UNSURE
        answer = page.stack(page.heading(report.summary or ""), page.sentence(_checked(report)))
    else:
        tone, answer = page.UNSURE, page.stack(page.heading("No verdict"), page.sentence(report.summary or ""))
    return page.box(
        tone,
        answer,
        *(page.sentence(note) for note in report.notes),
        page.divider(),
        page.aside(" ".join([f"Replayed on the CPU, from {report.started_from}.", *about])),
        page.bullets(caveats),
    )


def _checked(report: Report) -> str:
    checked = {name: count for name, count in report.checked.items() if count}
    if not checked:
        return "The cell ran to its end, and called no operation that CUDA checks."
    calls = ", ".join(f"`{name}` ({counted(count, 'call')})" for name, count in checked.items())
    return f"The cell ran to its end. Checked: {calls}."
