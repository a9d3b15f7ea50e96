"""The errors and warnings that zoo raises."""

import contextlib
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# What a terminal would act on: control characters, except tabs and the ends of lines, and the
# marks that turn the direction of what follows. Half a character cannot be printed at all.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]|\r(?!\n)")


def printable(text: str) -> str:
    """With each control character spelled out, as Python would write it."""
    return _CONTROL.sub(lambda found: ascii(found[0]).strip("'"), text)


class UsageError(ValueError):
    """A caller's mistake. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote anyone's file


class ShardingWarning(UserWarning):
    """The results are right, but something is less split than was asked for."""


def warn(message: str, category: type[Warning] = UserWarning, *, stacklevel: int) -> None:
    """As `warnings.warn`, for a message that may quote anyone's file."""
    warnings.warn(printable(message), category, stacklevel=stacklevel + 1)


@contextlib.contextmanager
def without_orbax_deprecations() -> Iterator[None]:
    """Orbax, which Grain imports too, uses names that the newest JAX deprecates."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="orbax")
        yield


# What Python raises when a value from a file is not of the kind that the code expects.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


@contextlib.contextmanager
def interpreting(file: str) -> Iterator[None]:
    """Around code that only makes sense of a file's values, so that any fault is the file's."""
    try:
        yield
    except UsageError:
        raise
    except MALFORMED as error:
        reason = str(error).partition("\n")[0][:200]
        raise UsageError(
            f"{file} lacks a value, or has one of the wrong kind ({type(error).__name__}: "
            f"{reason}). Correct it, or fetch it again."
        ) from error


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Refuses anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, but is {value!r}.")


def check_number(name: str, value: Any) -> None:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise UsageError(f"{name} must be a finite number, but is {value!r}.")


def check_function(name: str, value: Any) -> None:
    if not callable(value):
        raise UsageError(f"{name} must be a function, such as jax.nn.gelu, but is {value!r}.")


def first_few(names: Iterable[str], most: int = 5) -> str:
    """As in "a, b and 3 more"."""
    names = list(dict.fromkeys(names))
    listed = ", ".join(names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most} more"


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}{ending}"


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """The first few settings that differ, in words; empty if none does."""

    def shown(value: Any) -> str:
        return "unset" if value is None else repr(value)

    names = [name for name in new if new[name] != old.get(name)][:3]
    return "; ".join(f"{n} was {shown(old.get(n))} and is {shown(new[n])}" for n in names)
