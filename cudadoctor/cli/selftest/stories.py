"""The selftest's checks of a whole path: a training fails, and is saved and restored, or reported by `run`.

They share a folder. The training leaves its true state there after each step, for the check that comes next.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ...device.probe import probe
from ...device.training import optimizers
from ...device.training.boundaries import Boundaries
from ...moment import Checkpoints, Frozen, InsideCell, Limits, Pace, keep_alive, reach_of
from ...program import MAIN, Program
from ...saves import Owner, Store, Terms, restore, save_the_failure
from . import PASSED, CheckResult
from .checks import require

_BAD_LABEL, _GOOD_STEPS = 77, 5
_SETUP = f"""
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.BatchNorm1d(4096), torch.nn.Linear(4096, 3)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
features = torch.randn(8, 64).cuda()
labels = torch.zeros({_GOOD_STEPS + 1}, 8, dtype=torch.int64).cuda()
labels[-1, 3] = {_BAD_LABEL}
torch.save([model.state_dict(), optimizer.state_dict()], f"{{folder}}/first.pt")
"""
_TRAINING = """
for batch in labels:
    torch.nn.functional.cross_entropy(model(features), batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    torch.save([model.state_dict(), optimizer.state_dict()], f"{folder}/last.pt")
"""


class _EveryStep:
    """A listener that takes a checkpoint at the boundary of each step."""

    def __init__(self, checkpoints: Checkpoints, progress: InsideCell) -> None:
        self._steps = checkpoints.steps
        self._boundaries = Boundaries(lambda optimizer: progress.attempt(optimizer, Limits(), lambda: not probe()))

    def before_step(self, optimizer: Any) -> None:
        self._boundaries.before_step(optimizer)

    def after_step(self, optimizer: Any) -> None:
        self._boundaries.after_step(optimizer)
        if self._steps.count(optimizer):
            self._boundaries.wait_for_next(optimizer)


def training_is_saved(folder: Path) -> Iterator[CheckResult]:
    """Does what the extension does around two cells, with a checkpoint at every step."""
    program = Program({"__name__": MAIN, "folder": str(folder)})
    checkpoints, reach = Checkpoints(program), reach_of(_TRAINING)
    exec(_SETUP, program.namespace)
    checkpoints.after_cell(reach_of(_SETUP), Limits())
    before = checkpoints.before_cell(reach, Limits())
    progress = InsideCell(checkpoints, reach, Pace(0), lambda step: None)

    optimizers.listen(_EveryStep(checkpoints, progress))
    with contextlib.suppress(RuntimeError):
        exec(_TRAINING, program.namespace)
    require(probe(), "The GPU did not fail at a bad label.")
    keep_alive(program)
    saved = save_the_failure(Frozen(before, is_late=False, progress=progress), _store(folder))
    require(saved.file and not saved.lost, f"These were not saved: {saved.lost}")
    require(not saved.why_no_latest, f"Its newest checkpoint was not saved: {saved.why_no_latest}")
    yield CheckResult(PASSED, f"a model and its optimizer, after {_GOOD_STEPS} steps")


def save_is_restored(folder: Path) -> Iterator[CheckResult]:
    saves = _store(folder).saves()
    require(saves, "There is no save to restore.")
    for archive, truth in ((saves[0].open(), "first.pt"), (saves[0].open().at_latest(), "last.pt")):
        program = Program({"__name__": MAIN})
        restore(archive, program, Terms())
        model, optimizer = program.namespace["model"], program.namespace["optimizer"]
        true_weights, true_optimizer = torch.load(folder / truth, weights_only=True)
        _require_same([model.state_dict(), optimizer.state_dict()["state"]], [true_weights, true_optimizer["state"]])
    model(program.namespace["features"]).sum().backward()
    optimizer.step()
    require(not torch.equal(model[0].weight, true_weights["0.weight"]), "The restored model does not learn.")
    yield CheckResult(PASSED, "bit for bit, and training goes on")


def run_guards_and_saves(folder: Path) -> Iterator[CheckResult]:
    _run_the_training(folder, "--save", str(folder / "weights"))
    weights = torch.load(folder / "weights" / "model.pt", weights_only=True)
    true_weights, _ = torch.load(folder / "last.pt", map_location="cpu", weights_only=True)
    _require_same([weights["0.weight"], weights["2.weight"]], [true_weights["0.weight"], true_weights["2.weight"]])
    yield CheckResult(PASSED, "the value, the line and the weights")


def run_records(folder: Path) -> Iterator[CheckResult]:
    _run_the_training(folder, "--recorder")
    yield CheckResult(PASSED, "the value and the line")


def _store(folder: Path) -> Store:
    return Store(folder / "saves", Owner("selftest"))


def _require_same(found: Any, true: Any) -> None:
    torch.testing.assert_close(found, true, rtol=0, atol=0, msg=lambda why: " ".join(why.split()))


def _run_the_training(folder: Path, *options: str) -> None:
    """Runs it as a script under `cudadoctor run`, which must name the bad label and its line."""
    script, report = folder / "train.py", folder / "report.json"
    script.write_text(f"folder = {str(folder)!r}{_SETUP}{_TRAINING}", encoding="utf-8")
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "cudadoctor", "run", *options, "--report", report, sys.executable, script]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    findings = json.loads(report.read_bytes())["findings"] if report.exists() else []
    found = [(finding["value"], "cross_entropy" in (finding["line"] or "")) for finding in findings]
    require(found == [(_BAD_LABEL, True)], f"It ended with: {' '.join(done.stderr[-200:].split())}")
