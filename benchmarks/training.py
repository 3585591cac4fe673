"""What checkpoints inside a cell cost: their share of a long run, and the hook between them."""

from .common import BERT, notebook, row, table

HOOK = """
from cudadoctor.device.training import optimizers
import timeit
optimizer = torch.optim.SGD([torch.zeros(1, device=device, requires_grad=True)], 0.1)
def hooks(): optimizers._before_step(optimizer, (), {}); optimizers._after_step(optimizer, (), {})
microseconds = min(timeit.repeat(hooks, number=100_000, repeat=7)) * 10
"""
# The state is real. A pause stands for the forward and backward passes. The share is at its highest as a
# checkpoint ends, so that is when it is taken.
RUN = """
optimizer = torch.optim.AdamW(model.parameters())
for weight in model.parameters(): weight.grad = torch.ones_like(weight)
optimizer.step(); optimizer.zero_grad()
size = 3 * sum(weight.nbytes for weight in model.parameters())
progress, started = extension.notebook.copying._progress, time.monotonic()
while progress.newest is None:
    time.sleep(0.5)
    optimizer.step()
ended, spent, due = time.monotonic() - started, progress.pace.spent, progress.pace.due - started
"""


def main():
    with notebook("device = 'cuda'", HOOK, BERT) as kernel:
        kernel.patience = 7200
        kernel.must(RUN)
        hook, size, ended, spent, due = kernel.value("[microseconds, size, ended, spent, due]")
    table(f"BERT-base and AdamW, {size / 1e9:.1f} GB", "Measured", "Goal")
    row("The hook between checkpoints", f"{hook:.2f} µs a step", "2 µs")
    row("The first checkpoint ends after", f"{ended:.0f} s", "")
    row("Time spent on it, with the estimates", f"{spent:.1f} s", "")
    row("Share of the run", f"{spent / ended:.2%}", "at most 1%")
    row("The next is due after", f"{due:.0f} s", "")
