"""From facts to the user's own names, the likely cause and its fix."""

from __future__ import annotations

import logging

from ..report import MAX_HINT

# Causes are tried in the order of their registration: the most specific evidence first.
from . import nonfinite, huggingface, labels, lookups, probabilities  # noqa: F401  # isort: skip
from .causes import CAUSES
from .evidence import Evidence
from .meanings import meanings, witnesses
from .names import Layout

__all__ = ["Evidence", "Layout", "explain", "witnesses"]

_log = logging.getLogger("cudadoctor")


def explain(evidence: Evidence) -> None:
    """Fill in the finding. These steps read the user's objects, and one that fails costs only itself."""
    for step in (_name_module, _name_variable, _name_values):
        try:
            step(evidence)
        except Exception:
            _log.debug("%s failed", step.__name__, exc_info=True)
    finding = evidence.finding
    for cause in CAUSES:
        try:
            if advice := cause(evidence):
                finding.hint = advice.hint(MAX_HINT)
                finding.cause, finding.guess, finding.fix = cause.__name__, advice.guess, advice.fix
                return
        except Exception:
            _log.debug("%s failed", cause.__name__, exc_info=True)


def _name_module(evidence: Evidence) -> None:
    if evidence.placement:
        evidence.finding.module = evidence.placement.path or evidence.placement.root_name
        evidence.finding.layer = evidence.placement.expression


def _name_variable(evidence: Evidence) -> None:
    finding = evidence.finding
    if evidence.holder and finding.elements and not finding.message:
        for element in finding.elements:
            element["variable"] = evidence.holder.element(element["position"])
        finding.variable = finding.elements[0]["variable"]


def _name_values(evidence: Evidence) -> None:
    finding = evidence.finding
    if finding.kind == "index" and (names := meanings(evidence)):
        finding.meaning = names.get(finding.value)
        for element in finding.elements:
            element["meaning"] = names.get(element["value"])
