"""The recorder and the guard, beside plain PyTorch and `CUDA_LAUNCH_BLOCKING=1`.

Each runs in a process of its own. On hardware it times the steps. On the simulator, whose times mean nothing,
it counts waits and launches. On both it times the host's own work for one op.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time

import torch
import torch.nn.functional as F

import cudadoctor
from cudadoctor.cli.selftest.race import BLOCKING, MODES, race, serve
from cudadoctor.device.recorder import Recorder
from cudadoctor.program import Program

from .common import environment, has_hardware, on_gpu, row, table


def training(model, loss):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def workloads(batch, length, side):
    from torchvision.models import resnet50, segmentation
    from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel

    ids, labels = torch.randint(1000, (batch, length)).cuda(), torch.zeros(2 * batch).long().cuda()
    bert, gpt = BertForSequenceClassification(BertConfig()).cuda(), GPT2LMHeadModel(GPT2Config()).cuda().eval()
    options = {"do_sample": True, "min_new_tokens": 10, "max_new_tokens": 10, "pad_token_id": 0}
    resnet, images = resnet50().cuda(), torch.rand(2 * batch, 3, side, side).cuda()
    fcn, masks = segmentation.fcn_resnet50(weights_backbone=None).cuda(), torch.randint_like(images[:, 0], 21).long()
    return {
        "BERT-base step": training(bert, lambda: bert(ids, labels=labels[:batch]).loss),
        "GPT-2, 10 tokens": lambda: gpt.generate(ids[:2, :8], **options),
        "ResNet-50 step": training(resnet, lambda: F.cross_entropy(resnet(images), labels)),
        "FCN-ResNet-50 step": training(fcn, lambda: F.cross_entropy(fcn(images)["out"], masks)),
    }


def counts():
    import gpusim

    def count(step):
        step()
        before = gpusim.syncs(), gpusim.launches()
        step()
        return gpusim.syncs() - before[0], gpusim.launches() - before[1]

    return {name: count(step) for name, step in workloads(2, 16, 32).items()}


def host_microseconds():
    """The best of many short rounds, so that the host never waits for room in the device's queue."""
    tables = {device: torch.nn.Embedding(9, 1).to(device) for device in ("cuda", "cpu")}
    ids = {device: torch.zeros(16, 128, dtype=torch.int64).to(device) for device in tables}
    calls = {
        "A checked op": lambda: tables["cuda"](ids["cuda"]),
        "Another op": ids["cuda"].neg,
        "A checked op on CPU tensors": lambda: tables["cpu"](ids["cpu"]),
    }

    def once(call):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(100):
            call()
        return (time.perf_counter() - started) * 1e4

    return {name: min(once(call) for _ in range(300)) for name, call in calls.items()}


def in_new_process(measure, mode, **variables):
    with tempfile.TemporaryDirectory() as folder:
        env = environment(folder, CUDA_LAUNCH_BLOCKING=str(int(mode == BLOCKING)), **variables)
        command = on_gpu(sys.executable, "-m", __name__, measure.__name__, mode)
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def main():
    if has_hardware():
        times = race([sys.executable, "-m", __name__, "steps"], MODES, seconds=45)
        table("Time", "plain", *MODES[1:])
        for name, plain in times["plain"].items():
            row(name, f"{plain * 1000:.1f} ms", *(f"{times[mode][name] / plain:.3f}×" for mode in MODES[1:]))
    else:
        plain, *others = (in_new_process(counts, mode) for mode in MODES)
        table("Waits / launches", "plain", *(f"added by {mode}" for mode in MODES[1:]))
        for name, (waits, launches) in plain.items():
            added = (f"{other[name][0] - waits:,} / {other[name][1] - launches:,}" for other in others)
            row(name, f"{waits:,} / {launches:,}", *added)
    print()
    # Without its stand-in kernels the simulator runs torch's own code up to each launch, as hardware does.
    plain, *others = (in_new_process(host_microseconds, mode, GPUSIM_KERNELS="0") for mode in MODES[:3])
    table("Host time", "plain", "added by the recorder", "by the guard")
    for name, microseconds in plain.items():
        row(name, f"{microseconds:.1f} µs", *(f"{other[name] - microseconds:.1f} µs" for other in others))


if __name__ == "__main__":
    measure, mode = sys.argv[1:]
    if measure == "steps":
        serve(mode, workloads(16, 128, 224))
    else:
        recorder = Recorder(Program.main())
        recorder.switch(mode == "recorder")
        with cudadoctor.guard() if mode == "guard" else contextlib.nullcontext():
            print(json.dumps(globals()[measure]()))
        assert recorder.is_on == (mode == "recorder") and not recorder.skipped
