"""Sentences of fact that help to tell whether the value or the limit is wrong. None of them says which."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from ..libraries import is_instance
from ..program import OUR_FOLDER, is_users_code
from ..report import plain_number
from ..rules.sites import TORCH_FOLDER
from ..words import counted, number_text
from . import pretrained, splits
from .evidence import Evidence
from .facts import Comparison, Fact
from .limits import TABLES, rows_of
from .meanings import vocabulary
from .names import attributes_of, module_expression

_MOST_VALUES, _MOST_NAMES, _MOST_FUNCTIONS = 8, 2, 4
_NAMES_A_SPECIAL_VALUE = re.compile(
    r"(^|_)(pad(ding)?|ignored?|unk|unknown|mask|void|blank|[bes]os|sep|cls)(_|$)|token_(id|index)$", re.I
)
_ONLY_HANDS_ON = re.compile(r"wrap|inner|decorate|__call__|new_forward|<")

Comparisons = Iterator[Comparison]


def in_this_call(evidence: Evidence) -> Comparisons:
    finding = evidence.finding
    if not (finding.count and finding.shape and finding.valid and (finding.variable or math.prod(finding.shape) > 1)):
        return
    total = counted(math.prod(finding.shape), "value")
    text = f"{finding.count:,} of {total} {'is' if finding.count == 1 else 'are'} out of range"
    samples = {element["sample"] for element in finding.elements if element.get("sample")}
    if finding.count == len(finding.elements) > 1 and all(element.get("sample") for element in finding.elements):
        text += f", in {counted(len(samples), 'sample')}"
    if finding.variable:
        text += f"{': ' if finding.count == 1 else '; the first is '}`{finding.variable}`"
    bad = finding.bad_values
    is_a_long_run = len(bad) > _MOST_VALUES and bad[-1] - bad[0] == len(bad) - 1  # which the range below says better
    if len(bad) > 1 and not is_a_long_run:
        more = ", and others" if len(bad) > _MOST_VALUES else ""
        text += f". The bad values are {', '.join(map(str, bad[:_MOST_VALUES]))}{more}"
    tally = evidence.own_tally
    if tally and math.isfinite(tally.smallest) and tally.smallest < tally.largest:
        text += f". The {total} run from {_number(tally.smallest)} to {_number(tally.largest)}"
    yield Comparison(f"{text}.")


def in_the_dataset(evidence: Evidence) -> Comparisons:
    if evidence.population and (tally := evidence.tally) and tally.counts and len(tally.counts) > 1:
        span = f"from {tally.smallest} to {tally.largest}"
        yield Comparison(f"Over all the samples there are {len(tally.counts):,} different values, {span}.")


def splits_that_passed(evidence: Evidence) -> Comparisons:
    for dataset, batches in evidence.passed[:_MOST_NAMES]:
        name = next((f"`{name}`" for name, value in evidence.objects if value is dataset), "Another dataset")
        text = f"{name} had no bad value: this check passed in {counted(batches, 'batch')}, which is one whole pass."
        yield Comparison(text, Fact.SPLIT_PASSED)


def splits_that_differ(evidence: Evidence) -> Comparisons:
    if evidence.bad and (text := splits.disagreement(evidence)):
        yield Comparison(text, Fact.SPLITS_DISAGREE)


def vocabulary_size(evidence: Evidence) -> Comparisons:
    if found := pretrained.tokenizer_for(evidence) or pretrained.tokenizer_of_labels(evidence):
        name, tokenizer = found
        added = len(tokenizer) - tokenizer.vocab_size
        rest = f": {tokenizer.vocab_size:,} in its vocabulary, and {added:,} added" if added > 0 else ""
        yield Comparison(f"`{name}` has {len(tokenizer):,} tokens{rest}.", Fact.IS_A_TOKEN)
        own, models = str(tokenizer.name_or_path), pretrained.checkpoint_of_model(evidence)
        if own and own == models:
            yield Comparison(f"The tokenizer and the model were both loaded from `{own}`.", Fact.ONE_CHECKPOINT)
        elif own and models:
            yield Comparison(f"The tokenizer was loaded from `{own}`, and the model from `{models}`.")
    elif evidence.is_lookup and (words := vocabulary(evidence)):
        yield Comparison(f"`{words[0]}` has {len(words[1]):,} entries, numbered from 0 to {len(words[1]) - 1}.")


def names_of_the_value(evidence: Evidence) -> Comparisons:
    value = evidence.finding.value
    if evidence.finding.kind != "index":
        return
    names = {
        key: name
        for name, key, own in reversed(list(_settings(evidence)))
        if type(own) is int and own == value and _NAMES_A_SPECIAL_VALUE.search(key)
    }
    if names:
        shown = " and ".join(f"`{name}`" for name in list(names.values())[::-1][:_MOST_NAMES])
        yield Comparison(f"{value} is also the value of {shown}.")


def sibling_tables(evidence: Evidence) -> Comparisons:
    placement = evidence.placement
    if not (placement and evidence.is_lookup) or pretrained.is_in_model(evidence):
        return
    root, parent = placement.root_name, placement.path.rpartition(".")[0]
    others = [
        f"`{module_expression(root, path) if root else path}` has {rows_of(table):,}"
        for path, table in placement.root.named_modules()
        if isinstance(table, TABLES) and rows_of(table) != evidence.size and path.rpartition(".")[0] == parent
    ]
    if 0 < len(others) <= _MOST_NAMES:
        yield Comparison(f"This table has {counted(evidence.size, 'row')}. Beside it, {' and '.join(others)}.")


def librarys_functions(evidence: Evidence) -> Comparisons:
    inside = itertools.takewhile(lambda frame: not is_users_code(frame.f_code.co_filename), evidence.frames)
    frames = [
        frame
        for frame in inside
        if not frame.f_code.co_filename.startswith((OUR_FOLDER, TORCH_FOLDER, "<"))
        and not _ONLY_HANDS_ON.search(frame.f_code.co_name)
    ]
    if frames and evidence.finding.has_table:
        library = str(frames[0].f_globals.get("__name__")).partition(".")[0]
        names = dict.fromkeys(getattr(one.f_code, "co_qualname", one.f_code.co_name) for one in frames)
        route = ", then ".join(f"`{name}`" for name in list(names)[:_MOST_FUNCTIONS][::-1])
        yield Comparison(f"It happened inside {library}, by way of {route}.")


COMPARISONS = (
    in_this_call,
    in_the_dataset,
    splits_that_passed,
    splits_that_differ,
    vocabulary_size,
    names_of_the_value,
    sibling_tables,
    librarys_functions,
)


def _settings(evidence: Evidence) -> Iterator[tuple[str, str, Any]]:
    """The expression, the last name and the value of each variable, and of each field of a model's config."""
    for name, value in evidence.objects:
        if name.count(".") + name.count("[") < 2:
            yield name, re.findall(r"\w+", name)[-1], value
        if is_instance(value, "transformers.PreTrainedConfig", "transformers.PretrainedConfig"):
            yield from ((f"{name}.{key}", key, own) for key, own in attributes_of(value).items())


def _number(value: float) -> str:
    return number_text(plain_number(value))
