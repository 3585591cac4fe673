"""`cudadoctor show`: prints a saved report."""

from __future__ import annotations

import io
import sys
from pathlib import Path

from ..render import terminal
from ..render.files import NotAReport, read_report
from ..render.markup import printable
from .usage import BadUsage


def main(file: str, *, all_rows: bool, as_markdown: bool) -> int:
    try:
        report = read_report(Path(file))
    except NotAReport as error:
        raise BadUsage(str(error)) from None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, for a text that the terminal cannot show
    if as_markdown:
        print(printable(report.to_markdown()))
    else:
        terminal.show(report, sys.stdout, all_rows)
    return 0
