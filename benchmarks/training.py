"""What checkpoints inside a cell cost: their share of a long run, and the hook between them."""

from .common import BERT, notebook, row, table

HOOK = """
from cudadoctor.device import optimizers
import timeit
optimizer = torch.optim.SGD([torch.zeros(1, device=device, requires_grad=True)], 0.1)
def hooks(): optimizers._before_step(optimizer, (), {}); optimizers._after_step(optimizer, (), {})
microseconds = min(timeit.repeat(hooks, number=100_000, repeat=7)) * 10
"""
# The state is real, and all of it changes. A pause stands for the forward and backward passes.
RUN = """
optimizer = torch.optim.AdamW(model.parameters())
for weight in model.parameters(): weight.grad = torch.ones_like(weight)
optimizer.step(); optimizer.zero_grad()
state = [*model.parameters(), *(one[key] for one in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq"))]
progress, started, times, seen = doctor.copying.progress, time.monotonic(), [], None
while len(times) < 2:
    time.sleep(0.5)
    spent = progress.pace.spent
    optimizer.step()
    if progress.newest is not seen:
        seen = progress.newest
        times.append((time.monotonic() - started, progress.pace.spent - spent, progress.pace.spent))
        for one in state: one.data.add_(1)
"""


def main():
    with notebook("device = 'cuda'", HOOK, BERT) as kernel:
        kernel.patience = 7200
        kernel.must(RUN)
        size, times = kernel.value("sum(one.nbytes for one in state)"), kernel.value("times")
        print(f"The hook between checkpoints: {kernel.value('microseconds'):.2f} µs a step. The goal is 2.\n")
    table(f"BERT-base and AdamW, {size / 1e9:.1f} GB", "Ends after", "Takes", "Share of the run so far", "Goal")
    for number, (ended, took, spent) in enumerate(times, 1):
        row(f"Checkpoint {number}", f"{ended:.0f} s", f"{took:.1f} s", f"{spent / ended:.2%}", "at most 1%")
