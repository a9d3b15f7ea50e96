"""The labels in a row of the user's table."""

import collections
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from zoo._errors import UsageError, first_few
from zoo.data._rows import Row, missing_column


def _cell(row: Row, column: str) -> Any:
    if column not in row:
        raise missing_column(row, repr(column), "Name the one with the labels with --label-column.")
    return row[column]


def _name(value: Any) -> str:
    """pandas writes whole numbers as 1.0 once a column has had a gap."""
    text = " ".join(unicodedata.normalize("NFC", str(value)).split())
    return text.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", text) else text


def names_in(row: Row, column: str, several: bool) -> list[str]:
    value = _cell(row, column)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        value = ""
    if several and not isinstance(value, list):
        value = [part.strip(" []'\"") for part in re.split("[,;|]", str(value))]
    if not several and isinstance(value, list | dict):
        raise UsageError(f"{row.place} has several labels. For those, use --task multi-label.")
    names = [name for name in map(_name, value if several else [value]) if name]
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
        warnings.warn(
            f"Labels that differ only in case count as one: {first_few(mixed)}.", stacklevel=3
        )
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
