"""The labels in a row of the user's table."""

import collections
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from zoo._errors import UsageError, first_few, warn
from zoo.data._rows import Row, json_in, missing_column

# A text in quotes, a number or a truth value, in a list that Python or NumPy printed.
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+\.?\d*|True|False|None"""


def _cell(row: Row, column: str) -> Any:
    if column not in row:
        raise missing_column(row, repr(column), "Name the one with the labels with --label-column.")
    return row[column]


def _name(value: Any) -> str:
    """pandas writes whole numbers as 1.0 once a column has had a gap."""
    text = " ".join(unicodedata.normalize("NFC", str(value)).split())
    return text.partition(".")[0] if re.fullmatch(r"-?\d+\.0?", text) else text


def _unquoted(item: str) -> str | None:
    if item[0] in "'\"":
        return re.sub(r"\\(.)", r"\1", item[1:-1])
    return None if item == "None" else item


def _labels_in_text(text: str, row: Row) -> list[Any] | dict[str, Any]:
    """A cell holds a list as JSON, Python or NumPy write one, or labels with separators."""
    if text.startswith(("[", "{")) and (listed := json_in(text, row)) is not None:
        return listed
    plain = re.sub(rf"np\.\w+\(({_ITEM})\)", r"\1", text).replace("set()", "[]")
    items, punctuation = re.findall(_ITEM, plain), re.sub(_ITEM, "", plain)
    if re.fullmatch(r"[\[({][\s,]*[\])}]", punctuation):
        return [_unquoted(item) for item in items]
    if re.fullmatch(r"\{[\s,:]*\}", punctuation):
        return dict.fromkeys(items)
    return [part.strip(" []'\"") for part in re.split("[,;|]", text)]


def names_in(row: Row, column: str, several: bool) -> list[str]:
    value = _cell(row, column)
    if several and value is not None and not isinstance(value, list | dict):
        value = _labels_in_text(str(value).strip(), row)
    if not several and isinstance(value, list | dict):
        raise UsageError(f"{row.place} has several labels. For those, use --task multi-label.")
    labels = value if isinstance(value, list) else [value]
    if any(isinstance(label, list | dict) for label in labels):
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
    _warn_of_near_twins(spellings)
    numbered = all(re.fullmatch(r"-?\d{1,18}", name) for name in spellings)
    return tuple(spellings[name][0] for name in sorted(spellings, key=int if numbered else None))


def _warn_of_near_twins(names: Iterable[str]) -> None:
    """A full stop or full-width letters are more likely a slip than a class of their own."""
    alike = collections.defaultdict(list)
    for name in names:
        alike[unicodedata.normalize("NFKC", name).rstrip(".")].append(repr(name))
    if twins := [" and ".join(found) for found in alike.values() if len(found) > 1]:
        warn(
            f"These labels look alike, but are separate classes: {first_few(twins)}. If they mean "
            "the same, spell them the same.",
            stacklevel=4,
        )


def index_of(name: str, classes: Mapping[str, int], row: Row) -> int:
    """`classes` has the names in lower case."""
    if name.casefold() not in classes:
        raise UsageError(
            f"{row.place} has the label {name!r}, which is not among the classes "
            f"{first_few(classes, 10)}. Correct it, or add rows of it to the training data."
        )
    return classes[name.casefold()]
