"""Causes in which the model has fewer outputs than there are classes."""

from __future__ import annotations

from typing import Any

from ...report import Fix
from ...words import counted
from .. import pretrained
from ..evidence import Evidence
from ..facts import Fact
from ..fixes import edits
from ..fixes.sizes import with_size
from ..splits import classes_of_dataset
from .cause import Advice, cause_unless

_RAREST_CLASS = 0.001


def _classes_needed(evidence: Evidence) -> tuple[int, str] | None:
    """How many, and what says so: the dataset's own list, or all its labels if they have few gaps."""
    if not evidence.is_label:
        return None
    if classes := classes_of_dataset(evidence):
        return len(classes.numbers), f"`{classes.expression}` has {len(classes.numbers)} classes"
    labels = evidence.distinct
    if evidence.is_whole and labels[:1] == [0] and labels[-1] < 1.25 * len(labels) and not _are_strays(evidence):
        return labels[-1] + 1, f"The labels run from 0 to {labels[-1]}"
    return None


def _are_strays(evidence: Evidence) -> bool:
    """Whether the bad labels are too rare to be taken for a class, as a few pixels among all the masks are."""
    tally = evidence.population and evidence.tally
    if not (tally and tally.illegal and tally.legal):
        return False
    return sum(tally.illegal.values()) < _RAREST_CLASS * sum(tally.legal.values())


def _has_class_weights(evidence: Evidence) -> bool:
    """Whether the loss has a weight for each class, which would have to grow with the model."""
    return bool(evidence.mentions(r"(Loss|cross_entropy|nll_loss)\(.*\bweight="))


@cause_unless(Fact.COMPUTED, Fact.FILLED_IN, Fact.SPLIT_PASSED, Fact.SPLITS_DISAGREE, Fact.IS_A_TOKEN)
def too_few_num_labels(evidence: Evidence) -> Advice | None:
    """More classes than a transformers model's `num_labels`"""
    needed, found = _classes_needed(evidence), pretrained.classifier(evidence)
    if not (needed and found):
        return None
    return Advice(
        f"{needed[1]}, but the model has `num_labels={evidence.size}`. It probably needs `num_labels={needed[0]}`, "
        "where it is loaded.",
        None if _has_class_weights(evidence) else _with_num_labels(evidence, found[0], needed[0]),
    )


def _with_num_labels(evidence: Evidence, model: str, needed: int) -> Fix | None:
    statements = evidence.history.behind([model])
    if any(
        word in one.text for one in statements for word in ("id2label", "PeftModel", "load_state_dict", "load_adapter")
    ):
        return None
    loads = [(one, call) for one in statements for call in one.calls(r"\w*Classif\w*\.from_pretrained")]
    configs = [
        (one, call)
        for one in statements
        for call in one.calls(r"(?!\w*(Lora|Bytes|Peft))\w+Config(\.from_pretrained)?")
    ]
    options: dict[str, Any] = {"num_labels": needed}
    if len(loads) == 1 and not configs:  # the checkpoint may have a head of the old size
        return edits.with_keywords(*loads[0], **options, ignore_mismatched_sizes=True)
    return edits.with_keywords(*configs[0], **options) if len(configs) == 1 and not loads else None


@cause_unless(Fact.COMPUTED, Fact.FILLED_IN, Fact.SPLIT_PASSED, Fact.SPLITS_DISAGREE, Fact.IS_A_TOKEN)
def too_few_outputs(evidence: Evidence) -> Advice | None:
    """A last layer with fewer outputs than there are classes"""
    if not (needed := _classes_needed(evidence)):
        return None
    if evidence.finding.op == "one_hot":
        return Advice(f"{needed[1]}, but `num_classes` is {evidence.size}. It probably has to be {needed[0]}.")
    return Advice(
        f"{needed[1]}, but the model has {counted(evidence.size, 'output')}. Its last layer probably needs "
        f"{needed[0]}.",
        None if _has_class_weights(evidence) else with_size(evidence, needed[0]),
    )


@cause_unless(*Fact)
def one_batch_cannot_tell(evidence: Evidence) -> Advice | None:
    """Labels that only all the samples can explain"""
    if not evidence.is_label or evidence.is_whole or evidence.has_census:
        return None
    options = []
    if evidence.bad[0] > 0:
        is_pretrained = pretrained.classifier(evidence) is not None
        options.append("the model's `num_labels` is too small" if is_pretrained else "the model has too few outputs")
    if evidence.bad == [evidence.size] and 0 not in evidence.counts:
        options.append("the labels count from 1")
    elif evidence.bad != [evidence.size]:
        options.append("the labels are not numbered 0, 1, 2 and so on")
    options.append("a few rows have a wrong label")
    return Advice(f"One batch cannot tell why. Perhaps {', or '.join(options)}.{evidence.how_to_see_more}")
