"""Holding a directory's lock for several hosts."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from zoo._base import only_writer
from zoo._sharding import on_first_host


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Every host calls this, and the first one takes the lock."""
    with contextlib.ExitStack() as stack:
        on_first_host(lambda: stack.enter_context(only_writer(directory, "run")))
        yield
