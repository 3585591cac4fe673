"""The snapshot is bounded, and changes nothing that it reads."""

import pytest
import torch

from cudadoctor.snapshot.checksum import checksums
from cudadoctor.snapshot.memory import available_memory
from cudadoctor.snapshot.reach import EVERYTHING, reach_of

from .programs import CLASSIFIER, LOOKUP, TABLE, TRAIN

gpu = pytest.mark.gpu
MIRROR = "sys.modules['cudadoctor.notebook']._loaded.doctor.mirror"


def test_the_checksum_notices_reordering_and_paired_flips():
    values = torch.arange(2_000_001.0)
    variants = [values, values.flip(0), values.clone(), values.clone(), values.view(torch.uint8)[:-1].clone()]
    variants[2][[5, 7]] *= -1
    variants[3][[1, 1_000_000]] = values[[1_000_000, 1]]
    sums = checksums([tensor.untyped_storage() for tensor in (*variants, values.clone())])
    assert len(set(sums)) == len(variants) and sums[0] == sums[-1]


def test_a_containers_limit_counts(tmp_path):
    for name, text in {"max": "5000", "current": "3000", "stat": "inactive_file 500"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert available_memory(tmp_path) == 2500


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("python", "name"),
    [
        ("def f():\n    return model", "model"),
        ("frame.query('a > @limit')", "limit"),
        ("get_ipython().run_line_magic('time', 'step(batch)')", "batch"),
        ("eval('a' + 'b')", EVERYTHING),
        (r"""re.sub('\d\\', '\'', text)""", "text"),
        (r"get_ipython().run_cell_magic('time', '', 'a\nmodel')", "model"),
    ],
)
def test_what_a_cell_reaches(python, name):
    assert name in reach_of(python).names


@gpu
def test_it_holds_no_gpu_memory(kernel):
    empty = kernel.value("torch.cuda.memory_allocated()")
    kernel.must("model = nn.Linear(1000, 1000).cuda()", "assert model")
    assert kernel.must("del model; print(torch.cuda.memory_allocated())").stdout == f"{empty}\n"


@gpu
def test_only_what_changed_is_copied_again(kernel):
    kernel.must(CLASSIFIER, TRAIN)
    before = kernel.value(f"{MIRROR}.downloads")
    kernel.must("assert model and optimizer")
    assert kernel.value(f"{MIRROR}.downloads") == before
    kernel.must("model[0].bias.data += 1")  # which `_version` misses
    assert kernel.value(f"{MIRROR}.downloads") == before + 1


@gpu
@pytest.mark.simulated
def test_an_unchanged_model_costs_one_wait(kernel):
    kernel.must(CLASSIFIER, TRAIN, "import gpusim")
    kernel.must(
        "marks = []; mark = lambda _: marks.append(gpusim.syncs())",
        "get_ipython().events.callbacks['pre_run_cell'].insert(0, mark)",
    )
    waits = kernel.must("assert model and optimizer; print(gpusim.syncs() - marks[-1])").stdout
    kernel.must("get_ipython().events.unregister('pre_run_cell', mark)")
    assert waits == "1\n"


@gpu
def test_what_does_not_fit_is_named_and_never_passes_for_data(new_kernel):
    kernel = new_kernel("%config CudaDoctor.snapshot_memory_mb = 1", TABLE, "scores = torch.rand(1000, 1000).cuda()")
    assert "1 tensor left out, since it did not fit" in kernel.must("%cudadoctor").text
    card = kernel.run(f"scores.sum(); {LOOKUP}").text
    assert "Not saved: `scores`" in card

    report = kernel.check(f"scores.sum(); {LOOKUP}")
    assert report["findings"][0]["value"] == 77 and not report["exact"] and "`scores`" in " ".join(report["caveats"])
    for derived in ("table(scores.argmax(1))", "table(torch.tensor([int(scores.argmax())]).cuda())"):
        report = kernel.check(derived)
        assert (report["verdict"], report["findings"]) == ("inconclusive", []) and "`scores`" in str(report["caveats"])


@gpu
def test_no_object_is_changed_or_consumed(kernel):
    kernel.must("""
        class Careless:
            def __init__(self): self.handle = 1
            def __getstate__(self):
                del self.__dict__["handle"]
                return self.__dict__
        open("lines.txt", "w").write("a\\nb\\n")
        careless, numbers, letters, file = Careless(), (n for n in range(3)), iter("xy"), open("lines.txt")
        host = torch.zeros(2)
    """)
    code = "[careless.handle, next(numbers), next(letters), file.readline(), len(host.resize_(9))]"
    assert kernel.value(code) == [1, 0, "x", "a\n", 9]


@gpu
def test_awkward_objects_cost_a_caveat_at_worst(new_kernel):
    kernel = new_kernel(
        TABLE,
        """
        import threading
        class Stubborn:
            def __getstate__(self): raise RuntimeError("no")
        class Native:
            def __reduce__(self): raise RuntimeError("never")
        stubborn, native, lock = Stubborn(), Native(), threading.Lock()
        stubborn.size = 3
        cycle = []; cycle.append(cycle)
        deep = []
        for _ in range(50_000): deep = [deep]
        items, array = list(range(10_000_000)), np.zeros(2 << 30, np.uint8)
        """,
    )
    cell = (
        f"native, deep, lock; array[0] += 1; items[0] += 1\nprint(stubborn.size, cycle[0] is cycle, items[0])\n{LOOKUP}"
    )
    assert kernel.run(cell).stdout == "3 True 1\n"
    report = kernel.check(cell, "--full")
    assert report["findings"][0]["value"] == 77 and kernel.shown.stdout == "3 True 1\n"
    caveats = " ".join(report["caveats"])
    assert "`array` holds an array too large to copy" in caveats and "`native` holds a `Native`" in caveats
