"""Keeping a CPU step's temporaries mapped from one step to the next."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # mallopt's parameters


def keep_freed_memory() -> None:
    """For the whole process, unless the user has set up an allocator themselves.

    glibc returns every large block to the kernel when it is freed, so each step would fault its
    temporaries in again, a page at a time. Blocks of over 64 MiB from XLA's threads are still
    returned. One arena for all threads would keep them, but fragments, and so holds several copies.
    """
    settings = ("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD")
    if any(name.startswith(settings) for name in os.environ) or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
