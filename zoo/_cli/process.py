"""What the command sets for its whole process. The library sets none of this."""

import contextlib
import logging
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import click
import jax

from zoo._base import keep_freed_memory, printable
from zoo._sharding import has_tpu

_ABANDONED = re.compile(r"Event loop is closed|coroutine '.*' was never awaited")


def set_up_process() -> None:
    warnings.showwarning = _show_warning
    # Installed for compiling only, libtpu would ask a cloud metadata server for its chips.
    if not has_tpu():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    keep_freed_memory()
    _keep_compiled_programs()
    _quieten_orbax()


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(printable(f"Warning: {message}"), err=True)


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "shardzoo"


def _keep_compiled_programs() -> None:
    if not jax.config.jax_compilation_cache_dir:
        with contextlib.suppress(OSError):
            _cache_folder().mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(_cache_folder()))
            jax.config.update("jax_compilation_cache_max_size", 2**30)


def keep_no_programs_by_host() -> None:
    """Switches our cache off, since only process 0 writes it.

    On a restart that one alone would skip compiling, while other GPU hosts wait for its part in
    tuning. A cache that the user names can be one that all hosts share.
    """
    if jax.config.jax_compilation_cache_dir == str(_cache_folder()):
        jax.config.update("jax_compilation_cache_dir", None)


def _quieten_orbax() -> None:
    """Orbax logs a traceback before it raises an error, which the command reports in one line.

    It then abandons its other reads or writes, and each of those prints a traceback later.
    """
    import absl.logging

    previous = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if not _ABANDONED.search(str(unraisable.exc_value)):
            previous(unraisable)

    sys.unraisablehook = hook
    warnings.filterwarnings("ignore", _ABANDONED.pattern, RuntimeWarning)
    absl.logging.get_absl_logger().setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(
        lambda record: "never retrieved" not in record.getMessage()
    )
