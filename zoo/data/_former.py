"""Reading data as it was read for runs of formats 1 and 2, so that they resume on what they had.

Each reader asks `is_former` where it has since been corrected.
"""

import contextlib
import contextvars
from collections.abc import Iterator

_FORMER = contextvars.ContextVar("former", default=False)


def is_former() -> bool:
    return _FORMER.get()


@contextlib.contextmanager
def reading_of_format(format: int) -> Iterator[None]:
    token = _FORMER.set(format <= 2)
    try:
        yield
    finally:
        _FORMER.reset(token)
