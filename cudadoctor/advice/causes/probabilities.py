"""Causes of a probability that is out of range. A NaN is never one of these."""

from __future__ import annotations

import ast
import math

from ...report import Fix
from ...rules.tally import Tally
from ..evidence import Evidence
from ..fixes import edits
from ..fixes.conversions import converted, made_at, wrapped
from .cause import Advice, cause

_ROUNDING = 1e-3


def _finite_values(evidence: Evidence, op: str, argument: str) -> Tally | None:
    finding = evidence.finding
    if (finding.op, finding.argument) != (op, argument) or finding.message or not evidence.tally:
        return None
    return evidence.tally if math.isfinite(evidence.tally.largest - evidence.tally.smallest) else None


@cause
def probability_rounded_past_its_limit(evidence: Evidence) -> Advice | None:
    """A probability just outside 0 to 1"""
    values = _finite_values(evidence, "binary_cross_entropy", evidence.finding.argument or "")
    if values is None or max(-values.smallest, values.largest - 1) > _ROUNDING:
        return None
    text = f"{evidence.name} is outside 0 to 1 by less than {_ROUNDING}, which is probably rounding. Use `clamp` on it."
    return Advice(text, wrapped(evidence, "{0}.clamp(0, 1)"))


@cause
def logits_given_to_bce(evidence: Evidence) -> Advice | None:
    """Raw scores given to `BCELoss`"""
    values = _finite_values(evidence, "binary_cross_entropy", "input")
    if values is None:
        return None
    span = f"{evidence.name} runs from {values.smallest:.3g} to {values.largest:.3g}"
    if math.prod(evidence.finding.shape or ()) > 1 and values.is_whole:
        return Advice(f"{span}, all whole numbers. Are the prediction and the target swapped?")
    if evidence.mentions("[Ss]igmoid"):
        return None  # something after the sigmoid is at fault
    return Advice(
        f"{span}, so these are probably raw scores. `BCELoss` takes probabilities. `BCEWithLogitsLoss` takes raw "
        "scores, and applies the sigmoid itself. A score above 0 then means a probability above 0.5.",
        _with_logits(evidence),
    )


def _with_logits(evidence: Evidence) -> Fix | None:
    """The fix that has the loss take raw scores, if the notebook has just one such loss."""
    losses = [(one, call) for one in evidence.history.statements for call in one.calls("BCELoss|binary_cross_entropy")]
    if len({(one.text, call.lineno, call.col_offset) for one, call in losses}) != 1:
        return None
    statement, call = losses[-1]
    name = ast.unparse(call.func).replace("BCELoss", "BCEWithLogitsLoss").replace("_entropy", "_entropy_with_logits")
    return edits.replaced(statement, call.func, name) if "." in name else None  # a bare name would need importing


@cause
def unscaled_bce_target(evidence: Evidence) -> Advice | None:
    """Targets of 0 to 255, or -1 and 1, given to `BCELoss`"""
    if not (_finite_values(evidence, "binary_cross_entropy", "target") and evidence.counts):
        return None
    distinct = set(evidence.counts)
    if max(distinct) == 255 and min(distinct) >= 0 and distinct != {0, 1, 255}:
        text = f"{evidence.name} goes up to 255, so it is probably an image that was not scaled to 0 to 1."
        return Advice(f"{text} Divide by 255, {made_at(evidence)}.", converted(evidence, "{0} / 255"))
    if distinct == {-1, 1}:
        text = f"{evidence.name} holds only -1 and 1, so -1 is probably the negative class, which must be 0."
        return Advice(f"{text} Change it {made_at(evidence)}.", converted(evidence, "({0} + 1) / 2"))
    return None


@cause
def logits_given_to_multinomial(evidence: Evidence) -> Advice | None:
    """Raw scores given to `multinomial`"""
    values = _finite_values(evidence, "multinomial", "input")
    if values is None or values.smallest > -_ROUNDING:
        return None
    text = f"{evidence.name} has negative values, so these are probably scores or log-probabilities."
    return Advice(f"{text} `softmax` turns them into probabilities.", wrapped(evidence, "{0}.softmax(-1)"))
