"""Keeping a CPU step's temporaries mapped from one step to the next.

glibc returns every large block to the kernel when it is freed, so each step would fault its
temporaries in again, a page at a time. While a Trainer on CPUs is alive, we ask it not to.
"""

import ctypes
import os
import platform
import weakref

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's parameters
_owners: weakref.WeakSet[object] = weakref.WeakSet()


def keep_memory_while(owner: object) -> None:
    """Does nothing where the user has set up an allocator themselves."""
    theirs = any(
        name.startswith(("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD")) for name in os.environ
    )
    if theirs or platform.libc_ver()[0] != "glibc" or owner in _owners:
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    _owners.add(owner)
    weakref.finalize(owner, _release, libc)


def _release(libc: ctypes.CDLL) -> None:
    if not list(_owners):  # the values that glibc's own adjustment settles on
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
