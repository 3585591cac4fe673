"""A report as Markdown, to paste into a question."""

from __future__ import annotations

import dataclasses
import os
import re
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..masking import masked
from . import dataset_text
from .findings import picture_text, sample_name, values_text

if TYPE_CHECKING:
    from ..report import Finding, Report

_WIDTH = 110
_MOST_SAMPLES = 10
_ANYONES_HOME = r"(?<![\w.~])(?:/home|/Users|(?:/mnt/\w|\w:)[\\/]+Users)[\\/]+[^\\/\s'\"`]+"


def markdown_of(report: Report, with_samples: bool) -> str:
    """It is all in one block of code, so that nothing in it can become a link or a tag."""
    text = "\n".join(_lines(report, with_samples))
    if not with_samples:
        text = _without_samples(text, report)
    text = "\n".join(map(_wrapped, _without_homes(masked(text)).splitlines()))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    pictures = [one.picture for one in report.findings] + [one.picture for one in report.bad_samples[:_MOST_SAMPLES]]
    pngs = dict.fromkeys(one["png"] for one in pictures if with_samples and one and "png" in one)
    images = "".join(f"\n![A bad sample](data:image/png;base64,{png})\n" for png in pngs)
    return f"**Diagnosis by cudadoctor**\n\n{fence}text\n{text}\n{fence}\n{images}"


def _lines(report: Report, with_samples: bool) -> Iterator[str]:
    for finding in report.findings:
        yield from _diagnosis(finding)
        if with_samples and (text := picture_text(finding.picture)):
            yield f"  there: {text}"
    if not report.findings:
        yield report.summary or report.verdict
    yield from (f"  data: In {dataset_text(one.dataset)}: {one}." for one in report.coverage)
    for one in report.bad_samples[:_MOST_SAMPLES] if with_samples else ():
        parts = [sample_name(one), f"has {values_text(one)}.", one.about, picture_text(one.picture)]
        yield f"  sample: {' '.join(part for part in parts if part)}"
    yield from (f"  note: {text}" for text in [*report.notes, *report.caveats] if text != report.summary)
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    yield f"\nFrom the {report.source}. Versions: {versions or 'not recorded'}."


def _diagnosis(finding: Finding) -> Iterator[str]:
    yield str(dataclasses.replace(finding, hint=None) if finding.explanation else finding)
    if finding.explanation:
        yield f"  {'a guess at why' if finding.guess else 'why'}: {finding.explanation}"
    if finding.explanation and (fix := finding.fix):
        yield f"  {'if so' if finding.guess else 'fix'}: in {fix.where}, replace"
        yield from (textwrap.indent(fix.line, " " * 6), "    with", textwrap.indent(fix.code, " " * 6))


def _without_samples(text: str, report: Report) -> str:
    """A sentence always has a sample's file or text in backticks, and usually in brackets too."""
    abouts = {row.get("about") for finding in report.findings for row in finding.rows}
    abouts.update(one.about for one in report.bad_samples)
    for about in filter(None, abouts):
        text = text.replace(f" (`{about}`)", "").replace(f"`{about}`", "…")
    return re.sub(r"((?:[cC]omes?|came|is|,) from (?:`[^`]*`|item [^(]*?)) \(`.*`\)", r"\1", text)


def _without_homes(text: str) -> str:
    home = os.path.expanduser("~")
    if home.strip("/\\~"):
        text = re.sub(rf"{re.escape(home)}(?![\w-])", "~", text)
    return re.sub(_ANYONES_HOME, "~", text)


def _wrapped(line: str) -> str:
    if line.startswith(" " * 6):  # code
        return line
    return textwrap.fill(line, _WIDTH, subsequent_indent=" " * 4, break_long_words=False, break_on_hyphens=False)
