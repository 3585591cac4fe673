"""What happens after each cell, unasked."""

import psutil
import pytest

from .kernels import LOAD, eventually
from .programs import CLASSIFIER, LOOKUP, TABLE, TRAIN

pytestmark = pytest.mark.gpu


def workers(kernel):
    return psutil.Process(kernel.manager.provisioner.pid).children()


def test_a_healthy_cell_shows_nothing_and_its_stderr_passes(kernel):
    result = kernel.must(CLASSIFIER, TRAIN + "print('careful', end='', file=sys.stderr)")
    assert (result.outputs, result.stdout, result.stderr) == ([], "", "careful")


def test_an_ordinary_error_shows_nothing(kernel):
    result = kernel.run("raise KeyError('device-side assert triggered')")
    assert result.error.startswith("KeyError") and not result.outputs


def test_out_of_memory_needs_no_restart(kernel):
    result = kernel.run("torch.empty(1 << 42, device='cuda')")
    assert result.error.startswith("OutOfMemoryError")
    assert "no restart is needed" in result.text and "\n" not in result.text


def test_a_fault_of_ours_does_not_fail_the_cell(new_kernel):
    kernel = new_kernel("import cudadoctor.notebook.doctor as doctor; doctor.Snapshot = None")
    first, second = kernel.must("print(1)"), kernel.must("print(2)")
    assert (first.stdout, second.stdout) == ("1\n", "2\n")
    assert "Your cell was not affected" in first.text and not second.text


def test_loading_starts_no_context_and_unloading_turns_everything_off(new_kernel):
    kernel = new_kernel("%cudadoctor", "%cudadoctor guard on", "%%cudacheck\nx = torch.ones(2).cuda()")
    assert not kernel.value("torch.cuda.is_initialized()") and not workers(kernel)
    # The driver refuses a forked child once anything has so much as counted the devices.
    child = "pid = os.fork() or os._exit(int(torch.ones(2).cuda().sum()))"
    assert kernel.value(f"exec({child!r}) or os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])") == 2
    kernel.must("%reload_ext cudadoctor", "%unload_ext cudadoctor", TABLE)
    result = kernel.run(LOOKUP)
    assert "device-side assert" in result.error and not result.outputs
    assert "UsageError" in kernel.run("%cudadoctor").error


def test_the_card_explains_and_later_cells_get_one_line(new_kernel):
    kernel = new_kernel(TABLE)
    result = kernel.run(f"os.write(2, b'from native code\\n')\n{LOOKUP}")
    assert "device-side assert" in result.error
    for words in ("77 at `[1, 1]` went into `table`", "cell 4, line 2", "corrupted", "innocent", "short of a restart"):
        assert words in result.text
    native, folded = result.stderr.splitlines()
    assert native == "from native code" and "an index out of range" in folded
    report = kernel.report()
    later = kernel.run("ids.sum().item()")
    assert "still corrupted" in later.text and "\n" not in later.text
    assert kernel.report() == report
    assert eventually(lambda: workers(kernel))


@pytest.mark.parametrize(
    "code",
    [
        "rows = table(ids)",
        f"try:\n    {LOOKUP}\nexcept RuntimeError:\n    pass",
        f"%%capture\n{LOOKUP}",
    ],
)
def test_a_silent_failure_stops_run_all(new_kernel, code):
    kernel = new_kernel(TABLE)
    failing, queued = kernel.start(code), kernel.start("reached = True")
    result = kernel.finish(failing)
    assert result.error and "The CUDA context is corrupted" in result.text
    assert kernel.finish(queued).error.startswith("aborted")


def test_the_probe_decides_and_not_the_message(new_kernel):
    kernel = new_kernel(TABLE)
    disguise = "raise RuntimeError('CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`')"
    assert "no restart is needed" in kernel.run(disguise).text
    assert "The CUDA context is corrupted" in kernel.run(f"table(ids)\n{disguise}").text


@pytest.mark.simulated
def test_another_sticky_error_has_its_own_explanation(new_kernel):
    kernel = new_kernel(TABLE)
    text = kernel.run("import gpusim; gpusim.fault(700)").text
    assert "illegal memory access" in text and "outside its memory" in text
    report = kernel.report()
    assert (report["source"], report["verdict"], report["error_code"]) == ("probe", "inconclusive", 700)


def test_freeing_a_variable_on_a_dead_context_does_not_abort(new_kernel):
    kernel = new_kernel(TABLE, "batch = torch.ones(9).cuda(); batch.record_stream(torch.cuda.Stream())")
    kernel.run(
        f"def step():\n    local = batch + 1\n    local.record_stream(torch.cuda.Stream())\n    {LOOKUP}\nstep()"
    )
    kernel.run("1 / 0")
    assert kernel.must("del batch; import gc; gc.collect(); print('alive')").stdout == "alive\n"


def test_an_interrupt_during_the_snapshot_stops_the_cell(kernel):
    kernel.must("""
        import signal, time
        class Slow:
            def __reduce__(self):
                signal.raise_signal(signal.SIGINT)
                time.sleep(30)
        slow = Slow()
    """)
    result = kernel.run("print('ran', slow)")
    assert "Interrupted" in result.error and not result.stdout
    assert kernel.value("1") == 1


def test_loading_late_shows_the_card_and_finds_a_label_from_host_data(new_kernel):
    kernel = new_kernel(CLASSIFIER, TABLE, "labels[21] = 7", load=False)
    kernel.run(TRAIN + "torch.cuda.synchronize()")
    card = kernel.must(LOAD).text
    assert "The CUDA context is corrupted" in card and "a class label" not in card and "still corrupted" not in card
    kernel.must("%cudacheck")
    report = kernel.report()
    assert (report["findings"][0]["value"], report["findings"][0]["sample"]) == (7, "train_set[21]")
    assert not report["exact"]
    report = kernel.check(LOOKUP)
    assert report["verdict"] == "inconclusive" and "`ids`" in report["summary"]
    assert "<not computed>" in kernel.must("%%cudacheck\nprint(ids)").stdout


@pytest.mark.parametrize(
    "line",
    [
        "%cudadoctor restrat",
        "%cudadoctor guard",
        "%cudadoctor restart --force",
        "%%cudacheck --ful1\n1",
        "%cudacheck --timeout -3",
        '%cudacheck "',
    ],
)
def test_a_mistyped_option_gets_usage(kernel, line):
    result = kernel.run(line)
    assert result.error.startswith("UsageError") and "usage: %" in result.stderr and "Traceback" not in result.stderr


def test_the_help_names_every_option(kernel):
    assert {"--timeout", "--full"} <= set(kernel.value("get_ipython().find_cell_magic('cudacheck').__doc__").split())
    text = kernel.value("get_ipython().find_line_magic('cudadoctor').__doc__")
    for option in ("restart", "--discard", "restore", "--overwrite", "--previous", "delete", "guard", "recorder"):
        assert option in text
    assert "CudaDoctor.snapshot_memory_mb" in kernel.must("%config CudaDoctor").stdout
