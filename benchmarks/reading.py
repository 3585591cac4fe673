"""The scan beside the released one, `--data-only` beside its loader alone, and the worker's start.

Each script tells the time at which it gets to its marks, so that start-up can be left out. It uses a socket, since a
replay writes no files.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .common import ROOT, released, row, table

TOP = """
import torch, torch.nn as nn, torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
{imports}
import json, os, resource, socket, time
def mark(name):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with socket.socket(type=socket.SOCK_DGRAM) as line:
        line.sendto(json.dumps([name, time.time(), peak]).encode(), ("127.0.0.1", int(os.environ["MARKS"])))
torch.manual_seed(0)
BATCHES = int(os.environ["BATCHES"])
"""
TRANSFORMERS = "from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments"
FIXED = """
data = TensorDataset(torch.randint(1000, 30000, (BATCHES * 16, 128)), torch.randint(2, (BATCHES * 16,)))
def collate(rows): return dict(zip(("input_ids", "labels"), torch.utils.data.default_collate(rows)))
"""
VARYING = """
lengths = torch.empty(BATCHES * 16).log_normal_(3.5, 0.5).clamp(4, 256).long().tolist()
data = list(zip(torch.randint(1000, 30000, (sum(lengths),)).split(lengths), torch.randint(2, (len(lengths),))))
def collate(rows):
    ids = nn.utils.rnn.pad_sequence([ids for ids, _ in rows], True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.stack([y for _, y in rows])}
"""
ALONE = """
for step, batch in enumerate(DataLoader(data, 16, collate_fn=collate)):
    if step == 3: mark("learned")
mark("ended")
"""
LOOP = """
model = BertForSequenceClassification(BertConfig()).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step, batch in enumerate(DataLoader(data, 16, collate_fn=collate)):
    model(**{name: field.cuda() for name, field in batch.items()}).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 2: mark("learned")
mark("ended")
"""
TRAINER = """
class Marking(Trainer):
    def training_step(self, *args):
        loss = super().training_step(*args)
        if self.state.global_step == 2: mark("learned")
        return loss
options = TrainingArguments("runs", per_device_train_batch_size=16, num_train_epochs=1, save_strategy="no")
Marking(BertForSequenceClassification(BertConfig()), options, train_dataset=data, data_collator=collate).train()
mark("ended")
"""
START = "torch.optim.SGD(nn.Linear(2, 2).parameters(), 0.1); mark('ended')"
JOBS = {"Fixed lengths": (FIXED, LOOP), "Varying lengths": (VARYING, LOOP), "Under `Trainer`": (FIXED, TRAINER)}
CHECK = ["-m", "cudadoctor", "check"]


def marks_of(code, command, batches=0, package=ROOT, imports=TRANSFORMERS):
    """For each mark, the seconds from the command's start and the peak memory in kB."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(type=socket.SOCK_DGRAM) as line:
        line.bind(("127.0.0.1", 0))
        Path(folder, "job.py").write_text(TOP.format(imports=imports) + code)
        settings = {"MARKS": str(line.getsockname()[1]), "BATCHES": str(batches), "PYTHONPATH": str(package)}
        began = time.time()
        ran = subprocess.run(
            [sys.executable, *command, "job.py"], cwd=folder, env=os.environ | settings, capture_output=True, text=True
        )
        assert not ran.returncode, ran.stderr
        line.settimeout(1)
        marks = {}
        while "ended" not in marks:
            name, when, peak = json.loads(line.recv(1024))
            marks[name] = when - began, peak
        return marks


def batch_seconds(code, command, batches, **options):
    marks = marks_of(code, command, batches, **options)
    return (marks["ended"][0] - marks["learned"][0]) / (batches - 3), marks["ended"][1]


def scan(old):
    table("A BERT-base step in the scan", "Released", "Now", "Speed", "Goal")
    for name, (data, loop) in JOBS.items():
        before, now = (batch_seconds(data + loop, CHECK, 600, package=package)[0] for package in (old, ROOT))
        goal = "5×" if name == "Fixed lengths" else "1×"
        row(name, f"{before * 1000:.1f} ms", f"{now * 1000:.1f} ms", f"{before / now:.1f}×", goal)


def data_only():
    table("A batch of 20,000", "The loader alone", "`--data-only`", "Ratio", "Goal")
    for name, (data, loop) in JOBS.items():
        ways = [(data + ALONE, [], ""), (data + loop, [*CHECK, "--data-only"], TRANSFORMERS)]
        rounds = [
            [batch_seconds(code, command, 20_000, imports=imports)[0] for code, command, imports in ways]
            for _ in range(3)
        ]
        alone, now = map(min, zip(*rounds))
        row(name, f"{alone * 1000:.2f} ms", f"{now * 1000:.2f} ms", f"{now / alone:.1f}×", "at most 3×")


def growth():
    table("At ten times the size", "Batches", "Time a batch", "Memory added", "The data added")
    for name, flags, batches in (("The scan", [], 600), ("`--data-only`", ["--data-only"], 5_000)):
        small, large = (batch_seconds(FIXED + LOOP, [*CHECK, *flags], size) for size in (batches, 10 * batches))
        sizes, data = f"{batches:,} and {10 * batches:,}", 9 * batches * 16 * 129 * 8
        row(name, sizes, f"{large[0] / small[0]:.2f}×", f"{(large[1] - small[1]) / 1e3:.0f} MB", f"{data / 1e6:.0f} MB")


def start(old):
    table("Until a script has its optimizer", "Plain Python", "Released", "Now", "Of the released")
    for name, imports in (("torch", ""), ("With transformers", TRANSFORMERS)):
        ways = [([], ROOT), (CHECK, old), (CHECK, ROOT)]
        rounds = [
            [marks_of(START, command, 0, package, imports)["ended"][0] for command, package in ways] for _ in range(3)
        ]
        plain, before, now = map(min, zip(*rounds))
        row(name, f"{plain:.1f} s", f"{before:.1f} s", f"{now:.1f} s", f"{now / before:.2f}×")


def main():
    with released() as old:
        for part in (lambda: scan(old), data_only, growth, lambda: start(old)):
            part()
            print()
