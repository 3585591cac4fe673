"""From facts to the user's own names, the likely cause and its fix."""

from __future__ import annotations

import inspect
import re

from ..own_errors import harmless
from ..report import MAX_BAD_VALUES, MAX_HINT

# Causes are tried in the order of their registration: the most specific evidence first.
from . import nonfinite, tokens, positions, encodings, masks, labels, outputs, graphs, lookups, probabilities  # noqa: F401  # isort: skip
from .causes import CAUSES
from .evidence import Evidence
from .meanings import meanings, witnesses
from .names import Layout

__all__ = ["Evidence", "Layout", "explain", "witnesses"]


def explain(evidence: Evidence) -> None:
    """Fill in the finding. These steps read the user's objects, and one that fails costs only itself."""
    for step in (_name_module, _name_variable, _list_bad_values, _name_values):
        with harmless():
            step(evidence)
    finding = evidence.finding
    finding.hint = finding.explanation = finding.cause = finding.fix = None  # from less evidence, if any
    finding.guess = False
    if evidence.is_about_lengths:
        return
    for cause in CAUSES:
        with harmless():
            if advice := cause(evidence):
                finding.hint, finding.explanation = advice.hint(MAX_HINT), advice.text
                finding.cause, finding.guess, finding.fix = cause.__name__, advice.guess, advice.fix
                return


def _name_module(evidence: Evidence) -> None:
    if evidence.placement:
        evidence.finding.module = evidence.placement.path or evidence.placement.root_name
        evidence.finding.layer = evidence.placement.expression


def _name_variable(evidence: Evidence) -> None:
    finding = evidence.finding
    holder = evidence.any_holder
    if not (holder and finding.has_table):
        return
    if frame := holder.library_frame:
        code = frame.f_code
        arguments = inspect.getargs(code)
        parameters = [*arguments.args, arguments.varargs, arguments.varkw]
        is_in_no_batch = evidence.is_replay and not finding.batch  # only a replay follows the batches
        finding.library_variable = {
            "library": str(frame.f_globals.get("__name__")).partition(".")[0],
            "function": getattr(code, "co_qualname", code.co_name),
            "variable": holder.element(finding.elements[0]["position"]),
            "is_made_there": re.split(r"\W", holder.name)[0] not in parameters and is_in_no_batch,
        }
        return
    for element in finding.elements:
        element["variable"] = holder.element(element["position"])
    finding.variable = finding.elements[0]["variable"]


def _list_bad_values(evidence: Evidence) -> None:
    if not evidence.population:
        evidence.finding.bad_values = evidence.bad[:MAX_BAD_VALUES]


def _name_values(evidence: Evidence) -> None:
    finding = evidence.finding
    if finding.kind == "index" and (names := meanings(evidence)):
        finding.meaning = names.get(finding.value)
        for element in finding.elements:
            element["meaning"] = names.get(element["value"])
