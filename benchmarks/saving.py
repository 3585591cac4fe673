"""Saving and restoring 1 GB of GPU tensors, beside `torch.save` and `torch.load` in the same kernel."""

import statistics

from .common import notebook, row, table

ROUND = """
def seconds(action):
    started = time.perf_counter()
    kept = action()
    torch.cuda.synchronize()
    return time.perf_counter() - started

def one_round():
    import os
    from cudadoctor.snapshot.capture import Snapshot
    from cudadoctor.snapshot.frozen import Frozen
    from cudadoctor.snapshot.reach import ALL
    from cudadoctor.snapshot.restoring import restore
    from cudadoctor.snapshot.saving import save
    store, limits = doctor.store, doctor.config.snapshot_limits(patient=True)
    frozen = Frozen(Snapshot.take(ALL, doctor.mirror, limits, cell_will_run=False), doctor.mirror)
    times = [
        seconds(lambda: save(frozen, store, replace=True)),
        seconds(lambda: torch.save(tensors, "plain.pt")),
        seconds(lambda: restore(store.open(store.newest), overwrite=False)),
        seconds(lambda: torch.load("plain.pt")),
    ]
    assert store.newest.stat().st_size > 1e9
    store.delete(), os.remove("plain.pt")
    return times
"""


def main():
    with notebook("tensors = [torch.rand(2_500_000).cuda() for _ in range(100)]", ROUND) as kernel:
        rounds = [kernel.value("one_round()") for _ in range(5)]
    save, torch_save, restore, torch_load = map(statistics.median, zip(*rounds))
    table("1 GB", "cudadoctor", "torch", "Ratio", "Goal")
    row("Save", f"{save:.2f} s", f"{torch_save:.2f} s", f"{save / torch_save:.2f}×", "at most 1.5×")
    row("Restore", f"{restore:.2f} s", f"{torch_load:.2f} s", f"{restore / torch_load:.2f}×", "at most 1.5×")
