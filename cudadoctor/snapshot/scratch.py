"""Private temporary folders, named for their process so that a dead one's can be swept away."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from pathlib import Path


def _prefix() -> str:
    # Containers that share a /tmp each number their processes afresh.
    try:
        space = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        space = 0
    return f"cudadoctor-{space}-"


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix=f"{_prefix()}{os.getpid()}-"))


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def is_ours(path: Path) -> bool:
    return not hasattr(os, "getuid") or path.lstat().st_uid == os.getuid()


def sweep() -> None:
    import psutil  # here, since the selftest needs torch alone

    for folder in Path(tempfile.gettempdir()).glob(_prefix() + "*"):
        match = re.match(r"(\d+)-", folder.name.removeprefix(_prefix()))
        try:
            if match and is_ours(folder) and not psutil.pid_exists(int(match[1])):
                remove(folder)
        except OSError:
            continue  # another kernel swept it first


def free_disk() -> int:
    """The free bytes where the folders go. It is 0 if that is a file system in memory."""
    import psutil

    folder = os.path.realpath(tempfile.gettempdir()) + os.sep
    mounts = [
        one for one in psutil.disk_partitions(all=True) if folder.startswith(one.mountpoint.rstrip(os.sep) + os.sep)
    ]
    innermost = max(reversed(mounts), key=lambda one: len(one.mountpoint), default=None)
    return 0 if innermost and innermost.fstype in ("tmpfs", "ramfs") else shutil.disk_usage(folder).free
