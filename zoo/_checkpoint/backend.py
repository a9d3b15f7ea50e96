"""Importing Orbax."""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from zoo._errors import without_orbax_deprecations


@contextlib.contextmanager
def orbax() -> Iterator[Any]:
    """The module, without the tracebacks that it logs before raising: we report those errors."""
    with without_orbax_deprecations():
        import orbax.checkpoint

        logger = logging.getLogger("absl")  # only now: absl installs its own on import
        level = logger.level
        logger.setLevel(logging.CRITICAL)
        try:
            yield orbax.checkpoint
        finally:
            logger.setLevel(level)


def ignore_abandoned_tasks() -> None:
    """After one read or write fails, Orbax abandons the others, and each prints a traceback later.

    The filters must outlast the call, so they stay; they match nothing else of note.
    """
    previous = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if not _ABANDONED.search(str(unraisable.exc_value)):
            previous(unraisable)

    if getattr(previous, "__module__", None) != __name__:
        sys.unraisablehook = hook
    warnings.filterwarnings("ignore", _ABANDONED.pattern, RuntimeWarning)
    logging.getLogger("asyncio").addFilter(_is_news)


_ABANDONED = re.compile(r"Event loop is closed|coroutine '.*' was never awaited")


def _is_news(record: logging.LogRecord) -> bool:
    return "was never retrieved" not in record.getMessage()
