"""Causes of a class label that is out of range."""

from __future__ import annotations

import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..report import counted
from .causes import Advice, cause
from .evidence import Evidence
from .heads import classes_needed, wider_head
from .names import instances

_MARKERS = (-100, -1, 255)
_FEWEST_BLENDS = 3


def _ignore(evidence: Evidence, condition: str) -> str | None:
    """An expression that turns the labels that meet `condition` into ones that the loss skips."""
    ignored = evidence.requirement and evidence.requirement.ignore
    return None if ignored is None else f"{{0}}.long().masked_fill({condition}, {ignored})"


@cause
def detector_without_background(evidence: Evidence) -> Advice | None:
    """A torchvision detector whose `num_classes` leaves out the background"""
    is_detector = type(evidence.module).__module__.startswith("torchvision.models.detection")
    if not (is_detector and evidence.is_label and evidence.bad[0] > 0):
        return None
    return Advice(
        "torchvision's detectors keep class 0 for the background, and `num_classes` includes it. A label of "
        f"{evidence.bad[-1]} needs a detector built with `num_classes={evidence.bad[-1] + 1}` or more.",
        guess=False,
    )


@cause
def interpolated_mask(evidence: Evidence) -> Advice | None:
    """A mask that was resized with smoothing"""
    shape = evidence.finding.shape or []
    if not evidence.is_label or len(shape) < 3 or min(shape[-2:]) < 3:
        return None
    if evidence.values is None:
        solid, where = _common_values(evidence), "cover very few pixels"
    else:
        solid, where = _values_with_blended_edges(evidence, evidence.values), "occur only along edges"
    blended = [value for value in evidence.bad if value not in solid]
    if len(solid) < 2 or len(blended) < 2 or not min(solid) < blended[0] <= blended[-1] < max(solid):
        return None
    binary = solid == {0, 255} and evidence.size == 2
    expression = "({0} > 127).long()" if binary else _ignore(evidence, f"{{0}} >= {evidence.size}")
    return Advice(
        f"{evidence.name} has {len(blended)} in-between values that {where}, so it was probably "
        "resized with smoothing, or saved as JPEG. Resize masks with nearest-neighbour interpolation.",
        evidence.reassign(expression) if expression else None,
    )


def _values_with_blended_edges(evidence: Evidence, values: Tensor) -> set[int]:
    """The values that fill whole areas, if the bad ones that do not lie between their neighbours."""
    planes = values.reshape(-1, 1, *(evidence.finding.shape or [])[-2:]).float()
    highest, lowest, inner = F.max_pool2d(planes, 3, 1), -F.max_pool2d(-planes, 3, 1), planes[..., 1:-1, 1:-1]
    solid = set(inner[highest == lowest].long().unique().tolist())
    thin = inner.new_tensor([value for value in evidence.bad if value not in solid])
    # A thin line of some class stands out from its neighbours, where a blend lies between them.
    between = ((lowest < inner) & (inner < highest))[torch.isin(inner, thin)]
    return solid if between.float().mean() > 0.5 else set()


def _common_values(evidence: Evidence) -> set[int]:
    """From counts alone: the few values that fill the mask, if many others are each far rarer."""
    counts = {value: evidence.counts[value] for value in evidence.distinct}
    ranked = sorted(counts, key=counts.__getitem__, reverse=True)
    for number in range(2, min(evidence.size + 1, len(ranked) - _FEWEST_BLENDS) + 1):
        if counts[ranked[number - 1]] >= 10 * counts[ranked[number]]:
            return set(ranked[:number])
    return set()


@cause
def mask_of_0_and_255(evidence: Evidence) -> Advice | None:
    """A black-and-white mask, with 255 as its foreground"""
    if not (evidence.is_label and evidence.distinct == [0, 255] and evidence.size == 2):
        return None
    if "ignore_index=255" in evidence.source.replace(" ", ""):
        return None
    return Advice(
        f"{evidence.name} holds only 0 and 255, never 1, so 255 is probably the foreground of a "
        "black-and-white mask and should be class 1.",
        evidence.reassign("({0} == 255).long()"),
    )


@cause
def labels_shifted_below_zero(evidence: Evidence) -> Advice | None:
    """1 subtracted from labels that already started at 0"""
    if not (evidence.is_label and evidence.bad == [-1] and evidence.tally):
        return None
    if max(evidence.distinct, default=evidence.tally.largest) >= evidence.size - 1:
        return None
    statement = evidence.last_assignment().strip()
    if not re.search(r"(-=|[\w)\]]\s*-)\s*1\b(?!\.)", statement):
        return None
    return Advice(
        f"`{statement}` made a 0 into -1. The labels probably started at 0 already, or that line ran twice. "
        "Remove it, and load the labels again."
    )


@cause
def labels_of_plus_and_minus_one(evidence: Evidence) -> Advice | None:
    """Two classes, labelled -1 and 1"""
    if not (evidence.is_label and evidence.distinct == [-1, 1] and evidence.size == 2):
        return None
    return Advice(
        f"{evidence.name} holds only -1 and 1, never 0, so -1 is probably a class, and should be class 0.",
        evidence.reassign("({0} > 0).long()"),
    )


@cause
def label_meant_to_be_ignored(evidence: Evidence) -> Advice | None:
    """-1, -100 or 255 as a mark for no label"""
    if not evidence.is_label or len(evidence.bad) != 1 or evidence.bad[0] not in _MARKERS:
        return None
    marker = evidence.bad[0]
    if marker == 255 and evidence.size > 200:
        return None  # as likely a real class
    opening = f"{marker} is the only bad value in {evidence.name}, so it probably marks what has no label."
    if expression := _ignore(evidence, f"{{0}} == {marker}"):
        assert evidence.requirement
        text = f"{opening} This loss ignores only {evidence.requirement.ignore} (its `ignore_index`)."
        return Advice(text, evidence.reassign(expression))
    return Advice(
        f"{opening} `{evidence.finding.function}` cannot ignore a value: give those places a legal class, "
        "and mask them out of the result.",
        evidence.reassign(f"{{0}}.masked_fill({{0}} == {marker}, 0)"),
    )


@cause
def labels_counted_from_one(evidence: Evidence) -> Advice | None:
    """Labels that count from 1"""
    if not (evidence.is_label and evidence.bad == [evidence.size] and min(evidence.distinct, default=0) >= 1):
        return None
    size = evidence.size
    if evidence.distinct != list(range(1, size + 1)):
        return Advice(
            f"The largest label here is {size} and none is 0, but these are too few to tell why. If your labels "
            f"count from 1, subtract 1. If 0 is a class too, the model needs {size + 1} outputs."
        )
    ignored = evidence.requirement and evidence.requirement.ignore
    padded = ignored in evidence.counts
    return Advice(
        f"The labels run from 1 to {size} and none is 0, so they probably count from 1. Classes count from 0: "
        "subtract 1, once.",
        evidence.reassign(f"{{0}} - ({{0}} != {ignored}).long()" if padded else "{0} - 1"),
    )


@cause
def too_few_outputs(evidence: Evidence) -> Advice | None:
    """A last layer with fewer outputs than there are classes"""
    if not (needed := classes_needed(evidence)):
        return None
    models = {id(model): (name, model) for name, model in instances(evidence.namespace, nn.Module, depth=0)}
    heads = [code for entry in models.values() if (code := wider_head(*entry, evidence.size, needed))]
    return Advice(
        f"The labels run from 0 to {needed - 1}, but the model has {counted(evidence.size, 'output')}. Unless "
        f"the data is wrong, it needs at least {needed}. Create the optimizer again after changing the layer.",
        evidence.before_cell_line(heads[0]) if len(heads) == 1 else None,
    )
