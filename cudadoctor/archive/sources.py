"""The source code that a save keeps, so that a restored function still has lines to show in an error."""

from __future__ import annotations

import inspect
import linecache
import tokenize

from ..masking import masked
from ..moment.process import environment


def definitions(file: str, first_lines: set[int]) -> list[str]:
    """The lines of a cell, with all but those of these functions left blank. The line beside one may set a token."""
    lines = linecache.getlines(file)
    kept = ["\n"] * len(lines)
    for first in first_lines:
        try:
            block = inspect.getblock(lines[first - 1 :])
        except (tokenize.TokenError, SyntaxError):
            continue
        is_definition = bool(block) and block[0].lstrip().startswith(("def ", "async def ", "@"))
        for at, line in enumerate(block if is_definition else block[:1], first - 1):
            kept[at] = "\n" if environment.has_secret(line) else masked(line)
    return kept
