"""The labels in a row of the user's table."""

import ast
import collections
import io
import itertools
import math
import re
import tokenize
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from zoo._base import UsageError, first_few, warn
from zoo.data._tables.rows import Row, json_in, missing_column


def _cell(row: Row, column: str) -> Any:
    if column not in row:
        raise missing_column(row, repr(column), "Name the one with the labels with --label-column.")
    return row[column]


def _name(value: Any) -> str:
    """pandas writes whole numbers as 1.0 once a column has had a gap."""
    text = " ".join(unicodedata.normalize("NFC", str(value)).split())
    return text.partition(".")[0] if re.fullmatch(r"-?\d+\.0?", text) else text


def _labels_in_text(text: str, row: Row) -> list[Any] | dict[str, Any]:
    """A cell holds a list as JSON or Python write one, or labels with separators."""
    if not re.fullmatch(r"\[.*\]|\(.*\)|\{.*\}|set\(\)", text, re.S):
        return [part.strip(" '\"") for part in re.split("[,;|]", text)]
    if (listed := json_in(text, row)) is not None:
        return listed
    try:
        if _joins_texts(text):
            raise ValueError
        value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, tokenize.TokenError):
        raise UsageError(
            f"{row.place} has the labels {text[:60]}, which is no list in JSON or Python. Write "
            'them as ["billing", "urgent"], or as billing; urgent. For a NumPy array, save its '
            "tolist()."
        ) from None
    if isinstance(value, dict):
        return value
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _joins_texts(literal: str) -> bool:
    """Python would read ['a' 'b'], as NumPy prints it, as ['ab']."""
    tokens = tokenize.generate_tokens(io.StringIO(literal).readline)
    kinds = [token.type for token in tokens if token.type != tokenize.NL]
    return (tokenize.STRING, tokenize.STRING) in itertools.pairwise(kinds)


def names_in(row: Row, column: str, several: bool) -> list[str]:
    value = _cell(row, column)
    if several and value is not None and not isinstance(value, list | dict):
        value = _labels_in_text(str(value).strip(), row)
    if not several and isinstance(value, list | dict):
        raise UsageError(f"{row.place} has several labels. For those, use --task multi-label.")
    labels = value if isinstance(value, list) else [value]
    if any(isinstance(label, list | tuple | dict) for label in labels):
        raise UsageError(
            f"{row.place} has a mapping or nested lists under {column!r}. List only the labels "
            'that apply, as in ["billing", "urgent"].'
        )
    names = [_name(label) for label in labels if label is not None]
    names = [name for name in names if name]
    if not names and not several:
        raise UsageError(f"{row.place} has no {column}. Fill it in, or delete the row.")
    return names


def number_in(row: Row, column: str) -> float:
    value = _cell(row, column)
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text := str(value).strip()):
        raise UsageError(
            f"{row.place} has the {column} {text}, whose comma could mark thousands or decimals. "
            "Write numbers as 1234.5."
        )
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(
            f"{row.place} has the {column} {value!r}, but regression needs a number. Write it as "
            "1234.5, or delete the row."
        )
    return number


def classes_among(names: Iterable[str]) -> tuple[str, ...]:
    """Sorted, numbers by their value. Spellings that differ in case are one, the commonest."""
    spellings = collections.defaultdict(list)
    for name, _ in collections.Counter(names).most_common():
        spellings[name.casefold()].append(name)
    if mixed := [" and ".join(found) for found in spellings.values() if len(found) > 1]:
        warn(f"Labels that differ only in case count as one: {first_few(mixed)}.", stacklevel=3)
    numbered = all(re.fullmatch(r"-?\d{1,18}", name) for name in spellings)
    return tuple(spellings[name][0] for name in sorted(spellings, key=int if numbered else None))


def index_of(name: str, classes: Mapping[str, int], row: Row) -> int:
    """`classes` has the names in lower case."""
    if name.casefold() not in classes:
        raise UsageError(
            f"{row.place} has the label {name!r}, which is not among the classes "
            f"{first_few(classes, 10)}. Correct it, or add rows of it to the training data."
        )
    return classes[name.casefold()]
