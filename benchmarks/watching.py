"""The recorder and the guard, beside plain PyTorch, `CUDA_LAUNCH_BLOCKING=1` and `detect_anomaly`.

Each runs in a process of its own. On hardware it times the steps. On the simulator, whose times mean nothing,
it counts waits and launches, and times only the host's own work.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time

import torch

from .common import environment, has_hardware, on_gpu, row, table

MODES = ["plain", "recorder", "guard", "CUDA_LAUNCH_BLOCKING=1", "detect_anomaly"]


def training(model, loss):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def workloads(batch, length, side):
    from torchvision.models import resnet50
    from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel

    ids, labels = torch.randint(1000, (batch, length)).cuda(), torch.zeros(batch).long().cuda()
    bert = BertForSequenceClassification(BertConfig()).cuda()
    yield "BERT-base step", training(bert, lambda: bert(ids, labels=labels).loss)
    gpt = GPT2LMHeadModel(GPT2Config()).cuda().eval()
    options = {"do_sample": True, "min_new_tokens": 10, "max_new_tokens": 10, "pad_token_id": 0}
    yield "GPT-2, 10 tokens", lambda: gpt.generate(ids[:2, :8], **options)
    resnet, images = resnet50().cuda(), torch.rand(2 * batch, 3, side, side).cuda()
    yield (
        "ResNet-50 step",
        training(resnet, lambda: torch.nn.functional.cross_entropy(resnet(images), labels.repeat(2))),
    )


def step_seconds(step):
    times = []
    for _ in range(8):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(10):
            step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def counts(step):
    import gpusim

    step()
    before = gpusim.syncs(), gpusim.launches()
    step()
    return gpusim.syncs() - before[0], gpusim.launches() - before[1]


def host_microseconds():
    in_kernels = (lambda: 0) if has_hardware() else __import__("gpusim").seconds
    tables = {device: torch.nn.Embedding(9, 1, device=device) for device in ("cuda", "cpu")}
    ids = {device: torch.zeros(16, 128, dtype=torch.int64, device=device) for device in tables}
    calls = {
        "A checked op": lambda: tables["cuda"](ids["cuda"]),
        "Another op": ids["cuda"].neg,
        "A checked op on CPU tensors": lambda: tables["cpu"](ids["cpu"]),
    }

    def once(call):
        started = time.perf_counter() - in_kernels()
        for _ in range(100):
            call()
        return (time.perf_counter() - in_kernels() - started) * 1e4

    return {name: min(once(call) for _ in range(100)) for name, call in calls.items()}


def measure(mode):
    import cudadoctor
    from cudadoctor.device.recorder import RECORDER

    RECORDER.switch(mode == "recorder")
    scope = {"guard": cudadoctor.guard, "detect_anomaly": torch.autograd.detect_anomaly}.get(
        mode, contextlib.nullcontext
    )
    with scope():
        host = host_microseconds()
        if has_hardware():
            steps = {name: step_seconds(step) for name, step in workloads(16, 128, 224)}
        else:
            steps = {name: counts(step) for name, step in workloads(2, 16, 32)}
    assert RECORDER.is_on == (mode == "recorder") and not RECORDER.skipped
    return {"steps": steps, "host": host}


def in_new_process(mode):
    with tempfile.TemporaryDirectory() as folder:
        env = environment(folder, CUDA_LAUNCH_BLOCKING=str(int("BLOCKING" in mode)))
        done = subprocess.run(on_gpu(sys.executable, "-m", __name__, mode), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def main():
    results = {mode: in_new_process(mode) for mode in MODES}
    plain, others = results["plain"], [results[mode] for mode in MODES[1:]]
    if has_hardware():
        table("Time, as a ratio to plain", *MODES[1:])
        for name, seconds in plain["steps"].items():
            row(name, *(f"{other['steps'][name] / seconds:.3f}×" for other in others))
    else:
        table("Waits / launches", "plain", *(f"added by {mode}" for mode in MODES[1:]))
        for name, (waits, launches) in plain["steps"].items():
            added = (
                f"{other['steps'][name][0] - waits:,} / {other['steps'][name][1] - launches:,}" for other in others
            )
            row(name, f"{waits:,} / {launches:,}", *added)
    print()
    table("Host time added to", "recorder", "guard")
    for name, microseconds in plain["host"].items():
        row(name, *(f"{round(other['host'][name] - microseconds)} µs" for other in others[:2]))


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
