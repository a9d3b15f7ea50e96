"""The line of code that an operation came from."""

import functools
import linecache
import os
import sys
from typing import Any, NamedTuple

from jax.extend import core

_MACHINERY = ("jax", "equinox", "optax", "jaxtyping", "contextlib", "functools")
_ZOO = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CHECK = os.path.dirname(__file__) + os.sep


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def quoted(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"  {os.path.basename(self.file)}:{self.number}    {text}".rstrip()


def line_of(equation: core.JaxprEqn | None) -> Line | None:
    """The user's innermost line; or zoo's, if the user's code did not lead there."""
    lines = _lines(equation) if equation else []
    return next((line for line in lines if not is_zoos(line.file)), lines[0] if lines else None)


def is_the_users(shard_map: core.JaxprEqn) -> bool:
    """Not if zoo's code both calls it and begins its body."""
    innermost = [_lines(x)[:1] for x in (shard_map, *shard_map.params["jaxpr"].eqns[:1])]
    return not all(lines and is_zoos(lines[0].file) for lines in innermost)


def is_zoos(file: str) -> bool:
    return file.startswith(_ZOO)


def is_machinery(file: str) -> bool:
    return file.startswith(_machinery()) or file.startswith("<frozen")


def _lines(equation: core.JaxprEqn) -> list[Line]:
    """From the innermost, up to where the check began the trace."""
    traceback: Any = equation.source_info.traceback
    lines: list[Line] = []
    for frame in traceback.frames if traceback else ():
        if frame.file_name == _CHECK + "_program.py":
            break
        if not is_machinery(frame.file_name) and not frame.file_name.startswith(_CHECK):
            lines.append(Line(frame.file_name, frame.line_num))
    return lines


@functools.cache
def _machinery() -> tuple[str, ...]:
    files = [sys.modules[name].__file__ or "" for name in _MACHINERY]
    return tuple(file.removesuffix("__init__.py") for file in files)
