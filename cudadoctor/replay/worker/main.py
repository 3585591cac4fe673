"""The worker's main loop. It imports libraries once, and runs each pass in a fork of itself.

Where forking is unsafe or impossible it runs one pass and exits, and the kernel starts another worker.
"""

from __future__ import annotations

import ast
import contextlib
import importlib
import json
import os
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator

import psutil

from .. import system
from ..job import Job
from .channel import Channel


def main() -> None:
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    channel = Channel()
    threading.Thread(target=_exit_with, args=(int(sys.argv[2]), sys.argv[3]), daemon=True).start()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # if memory runs out, the system should pick this process and not the kernel

    from . import execution  # slow, so only once the watchdog is running

    shell = execution.prepare(channel, sys.argv[3])
    for line in requests:
        request = json.loads(line)
        if "warm" in request:
            _import(request["warm"], "")
            continue
        job = Job(**request["job"])
        _import(job.modules, shell.transform_cell(job.source))
        if not system.IS_LINUX:
            execution.run(job, shell, channel)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the thread above, which holds no lock that a pass needs
            child = os.fork()
        if not child:
            os.setpgid(0, 0)
            execution.run(job, shell, channel)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(OSError):
            os.killpg(child, signal.SIGKILL)  # its DataLoader workers
        channel.send("ended", status=status)


def _exit_with(kernel_id: int, folder: str) -> None:
    # Polled: the kernel's forked children keep its end of our pipes open after it has gone.
    with contextlib.suppress(psutil.Error):
        kernel = psutil.Process(kernel_id)
        while kernel.is_running() and kernel.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _import(modules: list[str], python: str) -> None:
    """A failure is left for the pass to meet again, and report."""
    for name in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    for statement in _library_imports(python):
        with contextlib.suppress(Exception):
            exec(compile(ast.Module([statement], []), "<imports>", "exec"), {})


def _library_imports(python: str) -> Iterator[ast.stmt]:
    """The cell's imports of the heavy libraries, which every pass would otherwise repeat."""
    heavy = {"accelerate", "lightning", "pytorch_lightning", "sentence_transformers", "torchvision", "transformers"}
    with contextlib.suppress(SyntaxError, ValueError):
        for statement in ast.parse(python).body:
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                names = (
                    [statement.module] if isinstance(statement, ast.ImportFrom) else [a.name for a in statement.names]
                )
                if all(str(name).partition(".")[0] in heavy for name in names):
                    yield statement
