"""A finding in words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import counted, dataset_text, listed, number_text

if TYPE_CHECKING:
    from ..report import BadSample, Census, Coverage, Finding, Picture, Step

_MOST_NAMED = 3
_MOST_VALUES = 4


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


def sample_note(finding: Finding) -> str | None:
    """The batch and the sample in which the value came."""
    about = finding.elements[0].get("about") if finding.elements else None
    item = None if finding.index is None else f"item {finding.index} of {dataset_text(finding.dataset or '')}"
    name = f"`{finding.sample}`" if finding.sample else item
    sample = " ".join(filter(None, [name, about and f"(`{about}`)"]))
    if finding.batch:
        epoch = f" of epoch {finding.epoch:,}" if finding.epoch else ""
        return f"It came in batch {finding.batch:,}{epoch} (counting from 1){f', from {sample}' if sample else ''}"
    if len(finding.candidates) == 1:
        return f"It may have come from {listed(finding.candidates)}, which has that value"
    if finding.candidates:
        return f"It may have come from any of these, which all have that value: {listed(finding.candidates)}"
    return f"It came from {sample}" if sample else None


def main_notes(finding: Finding) -> list[str]:
    """The notes that say when the value came."""
    notes = list(filter(None, [sample_note(finding)]))
    if finding.forward_line:
        notes.append(f"It happened in `backward()`. The line in the forward pass was `{finding.forward_line}`")
    if finding.origin and finding.origin["line"]:
        module = f", in `{finding.origin['module']}`" if finding.origin["module"] else ""
        notes.append(f"Traced back to `{finding.origin['line']}`{module}")
    return notes


def minor_notes(finding: Finding) -> list[str]:
    notes = []
    if inside := finding.library_variable:
        text = "Inside {library}, in `{function}`, it is called `{variable}`. That is not a variable of yours"
        notes.append(text.format(**inside))
    if finding.call and finding.call > 1:
        notes.append(f"This was call {finding.call:,} of that operation from this line")
    return notes


def finding_text(finding: Finding) -> str:
    lines = [finding.headline]
    if finding.line:
        lines.append(f"  {finding.where or 'at'}:  {finding.line}")
    if finding.innermost:
        lines.append("  {file}, line {lineno}:  {line}".format(**finding.innermost))
    lines += [f"  note: {note}" for note in finding.notes]
    for label, steps in (("limit", finding.limit_trail), ("value", finding.value_trail)):
        lines += [f"  {label}: {step_text(step)}" for step in steps]
    lines += [f"  note: {note}" for note in [*finding.comparisons, *filter(None, [finding.census])]]
    if finding.hint:
        lines.append(f"  help: {finding.hint}")
    return "\n".join(lines)


def step_text(step: Step) -> str:
    return f"{step.text}  {step.where}:  {step.line}" if step.line else step.text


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
    if census.unsteady:
        text += f" {census.unsteady:,} more had one only by chance, and not when read again."
    if census.is_random:
        text += " The samples change each time that they are read, so others may have one too."
    return text if census.checked == census.samples else f"{text} The dataset has {census.samples:,}."


def coverage_text(coverage: Coverage) -> str:
    if coverage.samples is None:
        read = f"the first {counted(coverage.checked, 'sample')}"
    elif coverage.checked == coverage.samples:
        read = f"all {coverage.checked:,} samples" if coverage.checked != 1 else "its 1 sample"
    else:
        read = f"only {coverage.checked:,} of {counted(coverage.samples, 'sample')}"
    bad = f"{coverage.bad:,} have" if coverage.bad > 1 else f"{coverage.bad or 'none'} has"
    return f"{read} {'was' if coverage.checked == 1 else 'were'} checked, and {bad} a bad value"


def picture_text(picture: Picture | None) -> str:
    """What can be said of a picture without showing it."""
    if not picture or "png" in picture:
        return ""
    return " ".join(f"{picture['before']} >>{picture['marked']}<< {picture['after']} {picture['caption']}".split())


def sample_name(sample: BadSample) -> str:
    return sample.sample or ("" if sample.index is None else f"item {sample.index} of {sample.dataset}")


def values_text(sample: BadSample) -> str:
    more = ", …" if len(sample.values) > _MOST_VALUES else ""
    return ", ".join(map(number_text, sample.values[:_MOST_VALUES])) + more


def samples_text(samples: Sequence[BadSample], count: int) -> str:
    """The first few bad samples, to follow their count."""
    named = [_sample_text(one) for one in samples[:_MOST_NAMED]]
    more = f", and {count - len(named):,} more" if count > len(named) else ""
    return f" ({'; '.join(named)}{more})" if named else ""


def _sample_text(sample: BadSample) -> str:
    if sample.sample:
        name = f"`{sample.sample}`"
    elif sample.index is not None:
        name = f"item {sample.index}" + (
            "" if sample.dataset == sample.split else f" of {dataset_text(sample.dataset)}"
        )
    else:
        name = f"the one with `{sample.about}`" if sample.about else "one"
    return f"{name} has {', '.join(map(number_text, sample.values[:_MOST_NAMED]))}"
