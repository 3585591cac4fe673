"""Cuts a fork of the user's own process off from the files that it has open, which no overlay can protect."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import stat


def let_go_of_open_files(spared: int) -> None:
    """Has each open file only read, from a position of its own. Pipes, sockets and devices lead nowhere."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {spared, nowhere}:
        try:
            mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
        except OSError:  # that of the listing itself
            continue
        if stat.S_ISDIR(mode):
            continue
        own = nowhere
        if stat.S_ISREG(mode) and flags & os.O_ACCMODE != os.O_WRONLY and descriptor > 2:
            with contextlib.suppress(OSError):
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, descriptor)
        if own != nowhere:
            os.close(own)


def protect_shared_memory() -> None:
    """Has a write to a mapped file, or to memory that the parent shares, end this process instead."""
    library = ctypes.CDLL(None)
    with open("/proc/self/maps", "rb") as maps:
        regions = [line.split()[:2] for line in maps]
    for span, rights in regions:
        if rights[1:2] == b"w" and rights[3:4] == b"s":
            start, end = (int(address, 16) for address in span.split(b"-"))
            if library.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ):
                raise OSError("shared memory could not be protected")
