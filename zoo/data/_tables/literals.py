"""Lists and objects that are written into a cell as text, by JSON, Python or NumPy."""

import ast
import io
import json
import tokenize
import warnings
from collections.abc import Iterator
from typing import Any

from zoo._base import BeyondLimitsError, UsageError, parse_json
from zoo.data._tables.row import Row

_NOT_A_LITERAL = (ValueError, TypeError, SyntaxError, MemoryError, RecursionError)


def value_in(text: str, row: Row) -> Any:
    """None if the text spells none."""
    try:
        return parse_json(text)
    except json.JSONDecodeError:
        pass
    except BeyondLimitsError as error:
        raise UsageError(f"{row.place} {error}. Correct the row, or delete it.") from error
    try:
        with warnings.catch_warnings(action="ignore"):  # of a backslash that escapes nothing
            value = ast.literal_eval(" ".join(_as_python(text.strip())))
    except (*_NOT_A_LITERAL, tokenize.TokenError):
        return None
    return list(value) if isinstance(value, tuple | set) else value


def _as_python(text: str) -> Iterator[str]:
    """NumPy prints a list without commas, and Python would read ['a' 'b'] as ['ab']."""
    after_a_value = False
    for kind, spelled, *_ in tokenize.generate_tokens(io.StringIO(text).readline):
        if kind in (tokenize.NL, tokenize.NEWLINE):
            continue
        is_atom = kind in (tokenize.STRING, tokenize.NUMBER, tokenize.NAME)
        if after_a_value and (is_atom or spelled in ("{", "[")):
            yield ","
        yield spelled
        after_a_value = is_atom or spelled in ("}", "]")
