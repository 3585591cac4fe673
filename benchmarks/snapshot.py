"""What the hooks add to a cell: the snapshot before it, and the probe and the refresh after it."""

from .common import BERT, notebook, row, table

STOPWATCH = """
import functools, statistics, cudadoctor.snapshot.mirror as mirror
spent = get_ipython().spent = {"hooks": [], "checksums": []}
def timed(function, times):
    @functools.wraps(function)
    def run(*args):
        started = time.perf_counter()
        result = function(*args)
        times[-1] += time.perf_counter() - started
        return result
    return run
for times in spent.values(): times.append(0)
mirror.checksums = timed(mirror.checksums, spent["checksums"])
events = get_ipython().events.callbacks
for name, hook in (("pre_run_cell", doctor._before), ("post_run_cell", doctor._after)):
    events[name][events[name].index(hook)] = timed(hook, spent["hooks"])
events["pre_run_cell"].insert(0, lambda _: [times.append(0) for times in spent.values()])
"""
TRAINER = """
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
rows = [{"input_ids": [1, 2], "labels": 0}] * 2
options = TrainingArguments("runs", max_steps=1, save_strategy="no", report_to=[])
trainer = Trainer(model, options, train_dataset=rows, processing_class=tokenizer)
trainer.train()
"""


def added_ms(kernel, cell, runs):
    """The median, apart from the device's checksums, and the number of tensors that were copied again."""
    kernel.must(cell)
    downloads = kernel.value("doctor.mirror.downloads")
    kernel.must(*[cell] * runs)
    times = kernel.value("get_ipython().spent")
    own = sorted(
        hooks - sums for hooks, sums in zip(times["hooks"][-runs - 1 : -1], times["checksums"][-runs - 1 : -1])
    )
    return own[runs // 2] * 1000, kernel.value("doctor.mirror.downloads") - downloads


def main():
    table("The cell reaches", "Added to it", "Goal")
    with notebook(STOPWATCH, "device = 'cuda'; small = {'a': torch.ones(8).cuda(), 'b': [1, 2]}") as kernel:
        alone, _ = added_ms(kernel, "small;", 51)
        kernel.must(BERT, TRAINER, "clutter = [str(n) for n in range(3_000_000)]")
        kernel.must("globals().update({f'name{n}': [n] for n in range(5000)})")
        crowded, _ = added_ms(kernel, "small;", 51)
        row("Small objects, in an empty namespace", f"{alone:.2f} ms", "under 2 ms")
        row("The same, beside BERT and 5,000 other names", f"{crowded:.2f} ms, {crowded / alone:.1f}×", "under 2 ms")
        bert, copied = added_ms(kernel, "model, tokenizer, trainer;", 7)
        row("BERT-base, its tokenizer and a used `Trainer`", f"{bert:.0f} ms, {copied} tensors copied", "under 100 ms")
        kernel.must("one, ten = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(n))).cuda() for n in (100, 1000))")
        one, ten = added_ms(kernel, "one;", 7)[0], added_ms(kernel, "ten;", 7)[0]
        row("1,000 layers instead of 100", f"{ten / one:.1f}×", "about 10×")
