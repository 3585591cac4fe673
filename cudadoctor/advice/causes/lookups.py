"""Causes of a bad index into a table or a tensor."""

from __future__ import annotations

import ast
import re

import torch

from ...words import counted
from ..evidence import Evidence
from ..facts import Fact
from ..fixes import edits
from ..fixes.conversions import wrapped
from ..fixes.sizes import with_room_for_the_largest, with_size
from ..history import Statement
from ..meanings import vocabulary
from ..pretrained import is_in_model
from .cause import Advice, cause, cause_unless

_CAST, _ROUNDING = r"\.(long|int)\(\)|torch\.(long|int64|int32)\b", r"\*|round\(|ceil\(|/"
_BINNING = r"\b(searchsorted|bucketize|digitize)\("
_COUNTING = r"nunique\(|len\((set\(|.*unique\()"


def _maker_of_the_size(evidence: Evidence) -> Statement | None:
    """The statement that computed an index whose only bad value is the size itself."""
    if evidence.is_label or not evidence.bad or evidence.bad != [evidence.size]:
        return None
    name = evidence.holder and re.split(r"\W", evidence.holder.name)[0]
    makers = [one for one in evidence.on_the_trail if name in one.binds]
    return next(iter(makers), None) or (evidence.history.binding(name) if name else None) or evidence.history.failing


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


@cause_unless(Fact.COMPUTED)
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


@cause_unless(Fact.COMPUTED)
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


def _was_counted(evidence: Evidence) -> bool:
    """Whether the table's size is a count of different ids."""
    return any(re.search(_COUNTING, link.step.line or "") for link in evidence.limit.links)


@cause_unless(Fact.COMPUTED, Fact.FILLED_IN, Fact.SPLITS_DISAGREE)
def raw_ids_as_rows(evidence: Evidence) -> Advice | None:
    """Raw ids used as row numbers"""
    if not _is_own_table(evidence) or evidence.bad[-1] < 2 * evidence.size:
        return None
    if not 0 < len(evidence.distinct) <= evidence.size:
        return None
    if len(evidence.distinct) < evidence.size and not _was_counted(evidence):
        return None
    return Advice(
        f"The table has {counted(evidence.size, 'row')}, but the ids go up to {evidence.bad[-1]} with gaps. It was "
        f"probably sized by counting them. Give them new numbers, 0 to {evidence.size - 1}, once for all the data "
        "and before you split it, as `pd.factorize` does."
    )


@cause_unless(Fact.COMPUTED, Fact.FILLED_IN, Fact.SPLITS_DISAGREE)
def unseen_category(evidence: Evidence) -> Advice | None:
    """A category that only evaluation has"""
    if not _is_own_table(evidence) or evidence.bad[-1] >= min(2 * evidence.size, evidence.size + 5):
        return None
    if evidence.module is None or evidence.module.training or vocabulary(evidence):
        return None
    return Advice(
        f"The model is evaluating, and {evidence.finding.value} is just past its table, so this is probably a category "
        "that training never saw. Keep one row for unknown categories, and map each of them to it."
    )


@cause_unless(Fact.COMPUTED, Fact.SPLIT_PASSED, Fact.SPLITS_DISAGREE)
def table_one_row_short(evidence: Evidence) -> Advice | None:
    """A table sized by its largest id"""
    if not (_is_own_table(evidence) and evidence.bad == [evidence.size]):
        return None
    fix = with_room_for_the_largest(evidence) or (with_size(evidence, evidence.size + 1) if evidence.is_whole else None)
    return Advice(
        f"The only bad id is the table's size, {evidence.size}. If ids count from 1, or the table was sized by the "
        f"largest id, it needs one more row.{'' if fix else evidence.how_to_see_more}",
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
