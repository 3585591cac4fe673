"""Causes of a bad index into a table or a tensor."""

from __future__ import annotations

import re

import torch

from ..report import Number, counted
from .causes import Advice, cause
from .evidence import Evidence
from .huggingface import is_in_model
from .meanings import vocabulary
from .positions import first_position, truncation

_CAST = re.compile(r"\.(long|int)\(\)|torch\.(long|int64|int32)\b")
# CUDA's cast saturates. An x86 CPU, where the cast may also have happened, gives the smallest integer for all three.
_CAST_FROM: dict[Number | None, str] = {
    **dict.fromkeys((-(2**63), -(2**31)), "NaN or infinity"),
    **dict.fromkeys((2**63 - 1, 2**31 - 1), "infinity"),
}
_ROUNDING = re.compile(r"\*|round\(|ceil\(")


def more_rows(evidence: Evidence, rows: int | str) -> str | None:
    """Code that adds rows of zeros to the running embedding and keeps the trained ones."""
    table = evidence.placement and evidence.placement.expression
    if not table or not isinstance(evidence.module, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
        return None
    extra = rows - evidence.size if isinstance(rows, int) else f"{rows} - {evidence.size}"
    return f"{table}.weight = torch.nn.Parameter(torch.nn.functional.pad({table}.weight, (0, 0, 0, {extra})))"


@cause
def sequence_too_long(evidence: Evidence) -> Advice | None:
    """A sequence longer than a hand-made position table"""
    name = (evidence.finding.module or "").lower()
    if not evidence.is_lookup or first_position(evidence) is None:
        return None
    # Ids that happen to count up, as the nodes of a graph do, are no positions.
    counts_a_length = re.search(r"arange\([^\n]*(shape|size|len|\b[TLt]\b)", evidence.source)
    if not (counts_a_length or re.search("pos|wpe", name)):
        return None
    assert evidence.values is not None and evidence.finding.shape
    start = first_position(evidence) or 0
    length, limit = int(evidence.values.max()) + 1 - start, evidence.size - start
    return Advice(
        f"The index counts up from {start} like positions, so a sequence of {length} is probably too long for "
        f"this table, which has room for {limit}. Cut sequences to {limit}, or build a larger table.",
        truncation(evidence, length, limit),
    )


@cause
def padding_as_index(evidence: Evidence) -> Advice | None:
    """-1 or -100 padding given to `gather` or an embedding"""
    marker = evidence.bad[0] if len(evidence.bad) == 1 and not evidence.is_label else None
    if marker not in (-1, -100) or evidence.finding.argument not in ("index", "indices"):
        return None
    why = "Only losses skip -100." if marker == -100 else f"Unlike `x[i]`, `{evidence.finding.op}` takes no -1."
    return Advice(
        f"{marker} is the only bad value in {evidence.name}, so it is probably padding or a missing value. {why} "
        "Point those places at a real row, and mask them out of the result.",
        evidence.reassign("{0}.clamp(min=0)"),
    )


@cause
def float_rounded_up(evidence: Evidence) -> Advice | None:
    """A float that became an index equal to the size"""
    if evidence.is_label or not evidence.bad or evidence.bad != [evidence.size]:
        return None
    statement = evidence.last_assignment().strip()
    if not (_CAST.search(statement) and _ROUNDING.search(statement)):
        return None
    return Advice(
        f"{evidence.name} is a float turned into an integer, and its only bad value is the size itself. The "
        f"float probably reached, or was rounded up to, {evidence.size}.",
        evidence.reassign(f"{{0}}.clamp(max={evidence.size - 1})"),
    )


@cause
def nan_as_index(evidence: Evidence) -> Advice | None:
    """NaN or inf cast to an integer"""
    if not (source := _CAST_FROM.get(evidence.finding.value)):
        return None
    return Advice(f"This is what {source} becomes when cast to an integer. Look for that value upstream.")


@cause
def raw_ids_as_rows(evidence: Evidence) -> Advice | None:
    """Raw ids used as row numbers"""
    if not evidence.is_lookup or evidence.bad[0] < 0 or evidence.bad[-1] < 2 * evidence.size:
        return None
    if not 0 < len(evidence.distinct) <= evidence.size:
        return None
    # Renumbering one batch would give the same id a different row in each.
    complete = len(evidence.distinct) == evidence.size and evidence.population is None
    if not complete and not re.search(r"nunique\(|len\((set\(|.*unique\()", evidence.source):
        return None
    return Advice(
        f"The table has {counted(evidence.size, 'row')}, but the ids go up to {evidence.bad[-1]} with gaps. It "
        f"was probably sized by counting them. Renumber them 0 to {evidence.size - 1}, once for all the data.",
        evidence.reassign("{0}.unique(return_inverse=True)[1]") if complete else None,
    )


@cause
def unseen_category(evidence: Evidence) -> Advice | None:
    """A category that the table was not built for"""
    if not evidence.is_lookup or evidence.bad[0] < evidence.size or evidence.bad[-1] >= 2 * evidence.size:
        return None
    if is_in_model(evidence):
        return None  # its rows are tokens or positions
    needed = evidence.bad[-1] + 1
    if found := vocabulary(evidence):
        text = f"`{found[0]}` has {needed} entries and the table {evidence.size}, so it probably grew afterwards."
    elif evidence.module is not None and not evidence.module.training and needed <= evidence.size + 5:
        text = (
            f"The model is evaluating, and {evidence.finding.value} is just past its table, so this is probably "
            "a category that training never saw."
        )
    else:
        return None
    code = more_rows(evidence, needed)
    return Advice(f"{text} Give unknown categories a row.", evidence.before_cell_line(code) if code else None)


@cause
def table_one_row_short(evidence: Evidence) -> Advice | None:
    """A table sized by its largest id"""
    if not (evidence.is_lookup and evidence.bad == [evidence.size]) or is_in_model(evidence):
        return None
    code = more_rows(evidence, evidence.size + 1)
    return Advice(
        f"The only bad id is the table's size, {evidence.size}. If ids count from 1, or the table was sized by "
        "the largest id, it needs one more row.",
        evidence.before_cell_line(code) if code else None,
    )


@cause
def index_became_float(evidence: Evidence) -> Advice | None:
    """An index tensor that became float"""
    # A finding of this kind has a layout only if its index argument is a float.
    if evidence.finding.kind != "dtype" or evidence.layout is None or evidence.values is None:
        return None
    if not torch.equal(evidence.values, evidence.values.round()):
        return None  # casting these would hide a different mistake
    return Advice(
        f"An index must be an integer tensor, but {evidence.name} is `{evidence.values.dtype}`, holding whole "
        "numbers. Division, or `cat` with a float tensor, turns integers into floats.",
        evidence.reassign("{0}.long()"),
        guess=False,
    )
