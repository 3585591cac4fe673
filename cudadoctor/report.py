"""What was found, as plain facts. Only these cross between processes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas

MAX_ELEMENTS = 10_000
MAX_HINT = 400
MAX_BAD_VALUES = 100
EXTRA_COLUMNS = ("variable", "meaning", "batch", "sample", "about")

Number = int | float | str


def plain_number(value: float) -> Number:
    """A number for a report. Strict JSON has no NaN or infinity, so those become "nan", "inf" and "-inf"."""
    return value if math.isfinite(value) else str(value)


def number_text(value: Number | None) -> str:
    if isinstance(value, float):
        short = f"{value:.6g}"
        # 1.0000001 must not read as a legal 1.
        return f"{value:.9g}" if float(short).is_integer() and not value.is_integer() else short
    return "NaN" if value == "nan" else str(value)


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 3600:,.0f} hours" if seconds >= 7200 else f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"


def seconds(text: str) -> float:
    """Reads a time limit. Parsers of options show this function's name in their errors."""
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def listed(names: Iterable[str], most: int = 8) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(f"`{name}`" for name in ordered[:most]) + more


@dataclass
class Fix:
    """Code that goes in the place of `line` of the user's code if it `replaces` that, and otherwise above it."""

    code: str
    line: str
    replaces: bool = False
    where: str | None = None
    """The cell that has that line, or its place in a script."""
    file: str | None = None
    """That script."""


@dataclass
class Census:
    """The same field, read for the whole dataset. docs/usage.md describes each key."""

    samples: int
    checked: int = 0
    unreadable: int = 0
    is_complete: bool = False
    bad: int = 0
    further: int = 0
    bad_values: list[dict[str, Any]] = field(default_factory=list)
    values: list[dict[str, Any]] = field(default_factory=list)
    longest_allowed: int | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)

    @property
    def has_more(self) -> bool:
        """Whether `--all` would show more."""
        return not self.is_complete or len(self.rows) < self.further

    def __str__(self) -> str:
        is_one = self.bad == 1
        total = (
            counted(self.samples, "sample")
            if self.checked == self.samples
            else f"the {self.checked:,} samples that were read"
        )
        if self.longest_allowed is not None:
            text = f"{self.bad:,} of {total} {'is' if is_one else 'are'} longer than {self.longest_allowed:,}."
        else:
            shown = [
                f"{number_text(one['value'])} in {counted(one['samples'], 'sample')}" for one in self.bad_values[:6]
            ]
            more = ", and other values" if len(self.bad_values) > len(shown) else ""
            text = f"{self.bad:,} of {total} {'has' if is_one else 'have'} a bad value"
            text += f": {', '.join(shown)}{more}." if shown else "."
        if self.unreadable:
            text += f" {self.unreadable:,} could not be loaded."
        return text if self.checked == self.samples else f"{text} The dataset has {self.samples:,}."


@dataclass
class Finding:
    """One fault. docs/usage.md describes each field."""

    kind: str
    op: str | None = None
    value: Number | None = None
    position: list[int] | None = None
    shape: list[int] | None = None
    valid: list[Number] | None = None
    count: int | None = None
    module: str | None = None
    line: str | None = None
    hint: str | None = None

    layer: str | None = None
    function: str | None = None
    argument: str | None = None
    message: str | None = None
    file: str | None = None
    lineno: int | None = None
    where: str | None = None
    innermost: dict[str, Any] | None = None
    call: int | None = None
    forward_line: str | None = None
    rank: int | None = None
    device: str | None = None

    variable: str | None = None
    library_variable: dict[str, Any] | None = None
    bad_values: list[int] = field(default_factory=list)
    meaning: str | None = None
    batch: int | None = None
    epoch: int | None = None
    sample: str | None = None
    census: Census | None = None
    origin: dict[str, Any] | None = None

    explanation: str | None = None
    cause: str | None = None
    guess: bool = False
    fix: Fix | None = None

    elements: list[dict[str, Any]] = field(default_factory=list)
    histogram: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Finding:
        parts: dict[str, Any] = {
            "fix": data["fix"] and Fix(**data["fix"]),
            "census": data["census"] and Census(**data["census"]),
        }
        return cls(**{**data, **parts})

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One for each bad element, and then one for each further bad sample."""
        return self.elements + (self.census.rows if self.census else [])

    @property
    def has_table(self) -> bool:
        return bool(self.elements) and not self.message

    @property
    def row_count(self) -> int:
        """How many rows there would be if none were left out."""
        return (self.count or 0) + (self.census.further if self.census else 0)

    @property
    def valid_text(self) -> str:
        low, high = self.valid or ("", "")
        return f"finite values from {low} up" if high == "inf" else f"{low} to {high}"

    @property
    def headline(self) -> str:
        """One sentence that stands alone. Identifiers are in backticks."""
        if self.message:
            return self.message
        value = number_text(self.value) + (f" (`{self.meaning}`)" if self.meaning else "")
        place = f" at `{self.position}`" if self.position else ""
        taker = f"`{self.function or self.op}`"
        if self.module:
            looks_up = (self.op or "").startswith("embedding")
            module = self.layer or self.module
            taker = f"`{module}`" if looks_up else f"{taker} in `{module}`"
        return f"{value}{place} went into {taker}, which takes {self.valid_text}"

    @property
    def notes(self) -> list[str]:
        """The circumstances, all of them measured."""
        return self.main_notes + self.minor_notes

    @property
    def main_notes(self) -> list[str]:
        """The notes that lead to the value."""
        notes = []
        if self.count and self.shape and self.valid and (self.variable or math.prod(self.shape) > 1):
            total = counted(math.prod(self.shape), "value")
            share = f"{self.count:,} of {total} {'is' if self.count == 1 else 'are'} out of range"
            first = ": " if self.count == 1 else "; the first is "
            notes.append(share + (f"{first}`{self.variable}`" if self.variable else ""))
        if len(self.bad_values) > 1:
            more = ", and others" if len(self.bad_values) > 8 else ""
            notes.append(f"The bad values are {', '.join(map(str, self.bad_values[:8]))}{more}")
        about = self.elements[0].get("about") if self.elements else None
        sample = " ".join(filter(None, [self.sample and f"`{self.sample}`", about and f"(`{about}`)"]))
        if self.batch:
            epoch = f" of epoch {self.epoch:,}" if self.epoch else ""
            notes.append(
                f"It came in batch {self.batch:,}{epoch} (counting from 1){f', from {sample}' if sample else ''}"
            )
        elif sample:
            notes.append(f"It came from {sample}")
        if self.forward_line:
            notes.append(f"It happened in `backward()`. The line in the forward pass was `{self.forward_line}`")
        if self.origin and self.origin["line"]:
            module = f", in `{self.origin['module']}`" if self.origin["module"] else ""
            notes.append(f"Traced back to `{self.origin['line']}`{module}")
        return notes

    @property
    def minor_notes(self) -> list[str]:
        notes = []
        if inside := self.library_variable:
            made = "{library} made this value, in `{function}`, and calls it `{variable}`"
            passed = "Inside {library}, in `{function}`, it is called `{variable}`. That is not a variable of yours"
            notes.append((made if inside["is_made_there"] else passed).format(**inside))
        if self.call and self.call > 1:
            notes.append(f"This was call {self.call:,} of that operation from this line")
        return notes

    def same_fault(self, other: Finding) -> bool:
        if (self.kind, self.position, self.valid) != (other.kind, other.position, other.valid):
            return False
        if isinstance(self.value, float) and isinstance(other.value, float):
            return math.isclose(self.value, other.value, rel_tol=1e-3)  # devices round differently
        return self.value == other.value

    def __str__(self) -> str:
        lines = [self.headline]
        if self.line:
            lines.append(f"  {self.where or 'at'}:  {self.line}")
        if self.innermost:
            lines.append("  {file}, line {lineno}:  {line}".format(**self.innermost))
        lines += [f"  note: {note}" for note in [*self.notes, *filter(None, [self.census])]]
        if self.hint:
            lines.append(f"  help: {self.hint}")
        return "\n".join(lines)


@dataclass
class Report:
    """The outcome of one replay, one stop by the guard, or one dead context."""

    context: str
    source: str
    verdict: str
    exact: bool = True
    caveats: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    summary: str | None = None
    notes: list[str] = field(default_factory=list)
    started_from: str | None = None
    method: str | None = None
    checked: dict[str, int] = field(default_factory=dict)
    matches_recorder: bool | None = None
    error_code: int | None = None
    remarks: list[dict[str, Any]] = field(default_factory=list)

    def add_caveats(self, *caveats: str) -> None:
        for caveat in caveats:
            self.exact = False
            if caveat not in self.caveats:
                self.caveats.append(caveat)

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON data."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Report:
        return cls(**{**data, "findings": list(map(Finding.from_dict, data["findings"]))})

    def to_frame(self) -> pandas.DataFrame:
        """A row per bad element, up to 10,000, and one per further bad sample. `attrs["count"]` has the true count."""
        import pandas

        rows = [{**element, "valid": one.valid} for one in self.findings for element in one.rows]
        extra = [key for key in EXTRA_COLUMNS if any(key in row for row in rows)]
        frame = pandas.DataFrame(rows, columns=["position", "value", "valid", *extra])
        if any(isinstance(row["value"], str) for row in rows):
            frame["value"] = frame["value"].astype(float)
        frame.attrs["count"] = sum(one.row_count for one in self.findings if one.elements)
        return frame


_last: Report | None = None


def publish(report: Report) -> None:
    global _last
    _last = report


def last_report() -> Report | None:
    """The newest report, or None."""
    return _last
