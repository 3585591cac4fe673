"""A finding in words."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from . import counted, number_text

if TYPE_CHECKING:
    from ..report import Census, Finding


def valid_text(finding: Finding) -> str:
    low, high = finding.valid or ("", "")
    return f"finite values from {low} up" if high == "inf" else f"{low} to {high}"


def headline(finding: Finding) -> str:
    """One sentence that stands alone. Identifiers are in backticks."""
    if finding.message:
        return finding.message
    value = number_text(finding.value) + (f" (`{finding.meaning}`)" if finding.meaning else "")
    place = f" at `{finding.position}`" if finding.position else ""
    taker = f"`{finding.function or finding.op}`"
    if finding.module:
        looks_up = (finding.op or "").startswith("embedding")
        module = finding.layer or finding.module
        taker = f"`{module}`" if looks_up else f"{taker} in `{module}`"
    return f"{value}{place} went into {taker}, which takes {finding.valid_text}"


def main_notes(finding: Finding) -> list[str]:
    """The notes that lead to the value."""
    notes = []
    if finding.count and finding.shape and finding.valid and (finding.variable or math.prod(finding.shape) > 1):
        total = counted(math.prod(finding.shape), "value")
        share = f"{finding.count:,} of {total} {'is' if finding.count == 1 else 'are'} out of range"
        first = ": " if finding.count == 1 else "; the first is "
        notes.append(share + (f"{first}`{finding.variable}`" if finding.variable else ""))
    if len(finding.bad_values) > 1:
        more = ", and others" if len(finding.bad_values) > 8 else ""
        notes.append(f"The bad values are {', '.join(map(str, finding.bad_values[:8]))}{more}")
    about = finding.elements[0].get("about") if finding.elements else None
    sample = " ".join(filter(None, [finding.sample and f"`{finding.sample}`", about and f"(`{about}`)"]))
    if finding.batch:
        epoch = f" of epoch {finding.epoch:,}" if finding.epoch else ""
        notes.append(
            f"It came in batch {finding.batch:,}{epoch} (counting from 1){f', from {sample}' if sample else ''}"
        )
    elif sample:
        notes.append(f"It came from {sample}")
    if finding.forward_line:
        notes.append(f"It happened in `backward()`. The line in the forward pass was `{finding.forward_line}`")
    if finding.origin and finding.origin["line"]:
        module = f", in `{finding.origin['module']}`" if finding.origin["module"] else ""
        notes.append(f"Traced back to `{finding.origin['line']}`{module}")
    return notes


def minor_notes(finding: Finding) -> list[str]:
    notes = []
    if inside := finding.library_variable:
        made = "{library} made this value, in `{function}`, and calls it `{variable}`"
        passed = "Inside {library}, in `{function}`, it is called `{variable}`. That is not a variable of yours"
        notes.append((made if inside["is_made_there"] else passed).format(**inside))
    if finding.call and finding.call > 1:
        notes.append(f"This was call {finding.call:,} of that operation from this line")
    return notes


def finding_text(finding: Finding) -> str:
    lines = [finding.headline]
    if finding.line:
        lines.append(f"  {finding.where or 'at'}:  {finding.line}")
    if finding.innermost:
        lines.append("  {file}, line {lineno}:  {line}".format(**finding.innermost))
    lines += [f"  note: {note}" for note in [*finding.notes, *filter(None, [finding.census])]]
    if finding.hint:
        lines.append(f"  help: {finding.hint}")
    return "\n".join(lines)


def census_text(census: Census) -> str:
    is_one = census.bad == 1
    total = (
        counted(census.samples, "sample")
        if census.checked == census.samples
        else f"the {census.checked:,} samples that were read"
    )
    if census.longest_allowed is not None:
        text = f"{census.bad:,} of {total} {'is' if is_one else 'are'} longer than {census.longest_allowed:,}."
    else:
        shown = [f"{number_text(one['value'])} in {counted(one['samples'], 'sample')}" for one in census.bad_values[:6]]
        more = ", and other values" if len(census.bad_values) > len(shown) else ""
        text = f"{census.bad:,} of {total} {'has' if is_one else 'have'} a bad value"
        text += f": {', '.join(shown)}{more}." if shown else "."
    if census.unreadable:
        text += f" {census.unreadable:,} could not be loaded."
    return text if census.checked == census.samples else f"{text} The dataset has {census.samples:,}."
