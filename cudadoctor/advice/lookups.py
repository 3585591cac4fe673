"""Causes of a bad index into a table or a tensor."""

from __future__ import annotations

import ast
import re

import torch

from ..words import counted
from . import edits
from .causes import Advice, cause
from .data import wrapped
from .evidence import Evidence
from .history import Statement
from .layers import size_of_table
from .meanings import vocabulary
from .pretrained import is_in_model

_CAST, _ROUNDING = r"\.(long|int)\(\)|torch\.(long|int64|int32)\b", r"\*|round\(|ceil\(|/"
_BINNING = r"\b(searchsorted|bucketize|digitize)\("
_COUNTING = r"nunique\(|len\((set\(|.*unique\()|\.max\(\)"


def _maker_of_the_size(evidence: Evidence) -> Statement | None:
    """The statement that computed an index whose only bad value is the size itself."""
    if evidence.is_label or not evidence.bad or evidence.bad != [evidence.size]:
        return None
    name = evidence.holder and re.split(r"\W", evidence.holder.name)[0]
    return (evidence.history.binding(name) if name else None) or evidence.history.failing


def _clamping(evidence: Evidence, maker: Statement, why: str) -> Advice:
    last, node = evidence.size - 1, maker.node
    is_the_index = evidence.holder and isinstance(node, ast.Assign) and maker.binds == {evidence.holder.name}
    fix = edits.replaced(maker, node.value, f"{{0}}.clamp(max={last})") if is_the_index else None  # type: ignore[attr-defined]
    return Advice(
        f"The only bad value is the size itself. {why} Put it in the last one, with `clamp(max={last})`.", fix
    )


@cause
def value_on_the_last_edge(evidence: Evidence) -> Advice | None:
    """A value on the upper edge of the last bin"""
    maker = _maker_of_the_size(evidence)
    binning = maker and (maker if re.search(_BINNING, maker.text) else evidence.mentions(_BINNING))
    if not binning:
        return None
    return _clamping(evidence, binning, "A value on or past the last edge has probably fallen outside the last bin.")


@cause
def float_rounded_up(evidence: Evidence) -> Advice | None:
    """A float that became an index equal to the size"""
    maker = _maker_of_the_size(evidence)
    if not (maker and re.search(_CAST, maker.text) and re.search(_ROUNDING, maker.text)):
        return None
    return _clamping(evidence, maker, f"It is a float that probably reached {evidence.size}, or was rounded up to it.")


@cause
def size_as_sentinel(evidence: Evidence) -> Advice | None:
    """The size itself as a mark for no entry, in `gather` or `one_hot`"""
    if evidence.finding.op not in ("gather", "one_hot", "index", "index_select", "scatter"):
        return None
    fillers = r"\b(full|full_like|masked_fill_?|where|pad|pad_sequence)\("
    if not (_maker_of_the_size(evidence) and (filler := evidence.mentions(fillers))):
        return None
    return Advice(
        f"The only bad value is the size itself, {evidence.size}. It probably marks an empty place, from "
        f"{filler.mention(fillers)}. Add one more entry for it, such as zeros, or leave those places out."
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
        "Give those places a row of their own; or point them at any row, and then mask them out of the result."
    )


def _is_own_table(evidence: Evidence) -> bool:
    """Whether the table is one that the user built.

    The rows of a transformers model's tables are tokens or positions.
    """
    return evidence.is_lookup and evidence.bad[0] >= evidence.size and not is_in_model(evidence)


def _sizing(evidence: Evidence) -> Statement | None:
    """The statement that counted the rows for the running table's model."""
    root = evidence.placement and evidence.placement.root_name
    statements = evidence.history.behind([re.split(r"\W", root)[0]]) if root else evidence.upstream
    return next((one for one in reversed(statements) if re.search(_COUNTING, one.text)), None)


@cause
def raw_ids_as_rows(evidence: Evidence) -> Advice | None:
    """Raw ids used as row numbers"""
    if not _is_own_table(evidence) or evidence.bad[-1] < 2 * evidence.size:
        return None
    if not 0 < len(evidence.distinct) <= evidence.size:
        return None
    if len(evidence.distinct) < evidence.size and not _sizing(evidence):
        return None
    return Advice(
        f"The table has {counted(evidence.size, 'row')}, but the ids go up to {evidence.bad[-1]} with gaps. It was "
        f"probably sized by counting them. Give them new numbers, 0 to {evidence.size - 1}, once for all the data "
        "and before you split it, as `pd.factorize` does."
    )


@cause
def table_sized_from_one_fold(evidence: Evidence) -> Advice | None:
    """A table sized from one part of the data"""
    sizing = _sizing(evidence) if _is_own_table(evidence) else None
    if not sizing:
        return None
    counted_from = evidence.history.behind(sizing.names, sizing.order)
    is_a_part = re.search("train|fold", sizing.text, re.I) or any(
        re.search(r"split\(", one.text) for one in counted_from
    )
    if not is_a_part or (evidence.bad == [evidence.size] and re.search(r"\.max\(\)(?!.*\+)", sizing.text)):
        return None
    return Advice(
        f"The table's size comes from {sizing.mention(_COUNTING)}, which probably sees only one part of the data. "
        f"Another part has the id {evidence.bad[-1]}. Number the ids once for all the data, and use that count."
    )


@cause
def unseen_category(evidence: Evidence) -> Advice | None:
    """A category that the table was not built for"""
    if not _is_own_table(evidence) or evidence.bad[-1] >= 2 * evidence.size:
        return None
    needed = evidence.bad[-1] + 1
    if found := vocabulary(evidence):
        return Advice(
            f"`{found[0]}` has {needed} entries and the table {evidence.size}, so it probably grew afterwards. Build "
            f"the model once `{found[0]}` is complete, or keep one row for all unknown entries."
        )
    if evidence.module is None or evidence.module.training or needed > evidence.size + 5:
        return None
    return Advice(
        f"The model is evaluating, and {evidence.finding.value} is just past its table, so this is probably a category "
        "that training never saw. Keep one row for unknown categories, and map each of them to it."
    )


@cause
def table_one_row_short(evidence: Evidence) -> Advice | None:
    """A table sized by its largest id"""
    if not (_is_own_table(evidence) and evidence.bad == [evidence.size]):
        return None
    size = size_of_table(evidence)
    is_largest_id = size is not None and re.fullmatch(r"(int\()?[^+]*\bmax\([^+]*", ast.unparse(size.node))
    fix = None
    if size and size.is_only_for_this and is_largest_id:
        fix = edits.replaced(size.statement, size.node, "{0} + 1")
    elif size and evidence.is_whole:
        fix = size.set_to(evidence.size + 1)
    where = size.origin if size and not fix else ""
    return Advice(
        f"The only bad id is the table's size, {evidence.size}. If ids count from 1, or the table was sized by the "
        f"largest id, it needs one more row.{where}{'' if fix else evidence.how_to_tell}",
        fix,
    )


@cause
def more_placeholders_than_features(evidence: Evidence) -> Advice | None:
    """More places to fill than `masked_scatter` has values for"""
    if evidence.finding.op != "masked_scatter":
        return None
    return Advice(
        "There are more places to fill than values for them. In a vision-language model, the text probably has more "
        "image tokens than the images give features. Let one processor make both, with the model's own image size, "
        "and give it one image for each image token in the prompt."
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
        "numbers. Division, or `cat` with a float tensor, turns integers into floats. `.long()` turns them back.",
        wrapped(evidence, "{0}.long()"),
        guess=False,
    )
