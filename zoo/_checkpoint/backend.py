"""Importing Orbax."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def orbax() -> Iterator[Any]:
    """The module, without the tracebacks that it logs before raising: we report those errors."""
    import orbax.checkpoint

    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield orbax.checkpoint
    finally:
        logger.setLevel(level)
