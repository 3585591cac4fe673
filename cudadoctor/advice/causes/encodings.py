"""Causes in which the way that a number was stored has made it bad, whether it is a label or an id."""

from __future__ import annotations

from ...report import Number
from ..evidence import Evidence
from ..facts import Fact
from .cause import Advice, cause, cause_unless

# CUDA's cast saturates. An x86 CPU, where the cast may also have happened, gives the smallest integer for all three.
_CAST_FROM: dict[Number | None, str] = {
    **dict.fromkeys((-(2**63), -(2**31)), "NaN or infinity"),
    **dict.fromkeys((2**63 - 1, 2**31 - 1), "infinity"),
}


@cause
def nan_as_index(evidence: Evidence) -> Advice | None:
    """NaN or inf cast to an integer"""
    if not (source := _CAST_FROM.get(evidence.finding.value)):
        return None
    return Advice(
        f"This is what {source} becomes when it is turned into an integer. Look for that value in the code before this."
    )


@cause_unless(Fact.FILLED_IN)
def wrapped_by_narrow_type(evidence: Evidence) -> Advice | None:
    """Ids that were stored in a type too small for them"""
    bad = evidence.bad
    for bits, spellings in ((8, r"\bint8\b|\.char\(\)"), (16, r"\bint16\b|\.short\(\)|\bshort\b")):
        half, stored = 2 ** (bits - 1), evidence.mentions(spellings)
        fits = bad and -half <= bad[0] and bad[-1] < 0 and bad[-1] + 2 * half < evidence.size
        if fits and (stored or len(set(bad) - {-1, -100}) > 1):
            where = f", in {stored.mention(spellings)}" if stored else ""
            return Advice(
                f"These ids were probably stored as `int{bits}`{where}. "
                f"That type ends at {half - 1}, so {bad[0] + 2 * half} became {bad[0]}. Make the data again with "
                f"`int32`, or read it as `uint{bits}`."
            )
    return None


@cause_unless(Fact.COMPUTED, Fact.FILLED_IN)
def missing_value_as_minus_one(evidence: Evidence) -> Advice | None:
    """A missing value that pandas or `dict.get` has coded as -1"""
    coders = r"\.codes\b|factorize\(|get_indexer\(|\.get\(.*, -1\)|fillna\(-1\)|(unknown|missing)_value=-1"
    if evidence.bad != [-1] or not (coder := evidence.mentions(coders)):
        return None
    remedy = (
        "A row with no label cannot be trained on, so drop those rows."
        if evidence.is_label
        else "Give it a row of its own: add 1 to all the codes, and build the table with one more row."
    )
    return Advice(f"-1 probably stands for a missing or unknown value, from {coder.mention(coders)}. {remedy}")
