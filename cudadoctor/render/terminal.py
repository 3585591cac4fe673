"""A report in the style of a compiler's message, for the command line."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from ..program import short_path
from ..report import Finding, Report, Step
from ..words.findings import picture_text
from .cards import with_new_lines
from .markup import printable
from .tables import sample_grid
from .wording import caveats_of, coverage_lines, what_was_checked

_RED, _GREEN, _YELLOW, _BLUE, _BOLD = "1;31", "1;32", "1;33", "1;34", "1"
_MOST_ROWS = 10


class _Style(NamedTuple):
    has_colour: bool

    def paint(self, colour: str, text: str) -> str:
        return f"\x1b[{colour}m{printable(text)}\x1b[0m" if self.has_colour else printable(text)

    def title(self, colour: str, label: str, text: str) -> str:
        return self.paint(colour, f"cudadoctor: {label}:") + self.paint(_BOLD, f" {text}")

    def remark(self, label: str, text: str) -> str:
        indented = printable(text).replace("\n", "\n      ")
        return f"{self.paint(_BLUE, '  =')} {self.paint(_BOLD, f'{label}:')} {indented}"


def show(report: Report, stream: TextIO, all_rows: bool = False) -> None:
    """Prints a report. It starts on a new line, since a progress bar may not have ended its own."""
    has_colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    print(f"\n{text_of(report, has_colour, all_rows)}", file=stream, flush=True)


def notice(text: str) -> None:
    """Prints one line to standard error. Unlike a warning, it cannot fail the program."""
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr:
            sys.stderr.write(f"cudadoctor: {printable(text)}\n")
            sys.stderr.flush()


def text_of(report: Report, has_colour: bool = False, all_rows: bool = False) -> str:
    style, lines = _Style(has_colour), []
    for finding in report.findings:
        lines += _diagnosis(finding, style, _read(report, style, all_rows) if finding is report.findings[0] else [])
    if not report.findings:
        lines += _without_a_finding(report, style)
    lines += [style.remark("note", text) for text in [*report.notes, *caveats_of(report)]]
    return "\n".join(lines)


def _without_a_finding(report: Report, style: _Style) -> list[str]:
    if report.context == "corrupted":
        colour, label = _RED, "the GPU has stopped"
    elif report.verdict == "clean":
        colour, label = _GREEN if report.exact else _YELLOW, "ok"
    else:
        colour, label = _YELLOW, "no result"
    checked = what_was_checked(report) if report.source == "replay" else ""
    return [
        style.title(colour, label, report.summary or ""),
        *_read(report, style),
        *([style.remark("note", checked)] if checked else []),
    ]


def _read(report: Report, style: _Style, all_rows: bool = False) -> list[str]:
    """What was found in each dataset."""
    lines = [style.remark("data", f"{lead} {text}") for lead, text in coverage_lines(report)]
    samples = report.bad_samples
    if len(samples) > 1:
        shown = samples if all_rows else samples[:_MOST_ROWS]
        more = f"The first {len(shown)}. `--all` lists them all, and so does `--report`." * (len(shown) < len(samples))
        grid = sample_grid(shown, with_split=len({one.split for one in samples}) > 1, with_pictures=False)
        lines.append(style.remark("bad samples", f"{more}\n{grid.text}"))
    return lines


def _diagnosis(finding: Finding, style: _Style, read: list[str]) -> list[str]:
    lines = [style.title(_RED, "error", finding.headline)]
    if finding.line and finding.file:
        is_a_file = os.path.isfile(finding.file)
        place = f"{short_path(finding.file)}:{finding.lineno}" if is_a_file else finding.where or finding.file
        lines += _quoted(place, finding.line, style)
    if inner := finding.innermost:
        lines += _quoted(f"{short_path(inner['file'])}:{inner['lineno']}", inner["line"] or "", style)
    if finding.rank is not None:
        lines.append(style.remark("note", f"Rank {finding.rank} failed first, on `{finding.device}`."))
    lines += [style.remark("note", f"{note}.") for note in finding.notes]
    if text := picture_text(finding.picture):
        lines.append(style.remark("in the text", text))
    for label, steps in (("the limit", finding.limit_trail), ("the value", finding.value_trail)):
        lines += [style.remark(label, "\n".join(_trail(steps)))] if steps else []
    lines += [style.remark("note", text) for text in finding.comparisons]
    lines += read
    if finding.hint and not finding.explanation:  # a report from the first release
        return [*lines, style.remark("help", finding.hint)]
    if finding.explanation:
        lines.append(style.remark("a guess at why" if finding.guess else "why", finding.explanation))
    if fix := finding.fix:
        label = "if so" if finding.guess else "fix"
        lines.append(style.remark(label, f"in {fix.where}, replace\n  {fix.line}\nwith\n" + _indented(fix.code)))
    return lines


def _trail(steps: list[Step]) -> Iterator[str]:
    for step, line in with_new_lines(steps):
        yield step.text
        if line:
            yield f"  {step.where}:  {line}"


def _quoted(place: str, code: str, style: _Style) -> list[str]:
    return [f"{style.paint(_BLUE, ' -->')} {printable(place)}", f"{style.paint(_BLUE, '  |')}   {printable(code)}"]


def _indented(code: str) -> str:
    return "\n".join(f"  {line}" for line in code.splitlines())
