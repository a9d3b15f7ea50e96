"""The labels in a column of the user's table."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from zoo._base import UsageError, first_few, warn
from zoo.data._former import is_former
from zoo.data._tables.literals import value_in
from zoo.data._tables.numbers import readings_of
from zoo.data._tables.row import Row, missing_column
from zoo.data._tables.structure import column_name

_INVISIBLE = "[\xad\u200b\u200e\u200f\u2060\ufeff]"
_BRACKETS = r"\[.*\]|\(.*\)|\{.*\}"
# What spreadsheets, databases, R and pandas write for a gap. The second kind may be a word too.
_ERROR = r"#(n/a|nv|(value|ref|div/0|num|null)!|name\?)|<na>|\\n"
_GAP = r"n[./]? ?a\.?|-?nan|nat|null|none|nil|missing|undefined|-?inf|#.*|\W+"


def cell_in(row: Row, column: str) -> Any:
    if column not in row:
        raise missing_column(row, repr(column), "Name the one with the labels with --label-column.")
    return row[column]


def declared_classes(row: Row, column: str) -> Sequence[str] | None:
    return row.schema.classes.get(column_name(column))


def is_unlabelled(row: Row, column: str) -> bool:
    """As a data set that names its classes marks a row whose label it withholds."""
    return declared_classes(row, column) is not None and row[column] == -1


def _name(value: Any) -> str:
    """A whole number has one name. pandas writes 1 as 1.0 once a column has had a gap."""
    text = unicodedata.normalize("NFC", str(value))
    if is_former():
        return re.sub(r"^(-?\d+)\.0?$", r"\1", " ".join(text.split()))
    text = " ".join(re.sub(_INVISIBLE, "", text).split())
    return re.sub(r"^(-?\d+)(\.|[.,]00?)$", r"\1", text)


def _declared_name(number: Any, classes: Sequence[str], row: Row) -> str:
    if number not in range(len(classes)):
        raise UsageError(
            f"{row.place} has the label {number!r}, but its file names {len(classes)} classes, "
            "counted from 0. Correct it, or delete the row."
        )
    return classes[int(number)]


def _labels_in_text(text: str, row: Row) -> Any:
    """A cell holds a list, or labels with separators."""
    if text == "set()":
        return []
    if not re.fullmatch(_BRACKETS, text, re.S):
        return [part.strip(" '\"") for part in re.split("[,;|]", text)]
    if (listed := value_in(text, row)) is None or (isinstance(listed, list) and ... in listed):
        raise UsageError(
            f"{row.place} has the labels {text[:60]}, which is no list in JSON or Python. Write "
            'them as ["billing", "urgent"], or as billing; urgent.'
        )
    return listed


def _spells_a_list(value: Any, row: Row) -> bool:
    """[18, 25] is a range, and can name one class."""
    if (
        is_former()
        or not isinstance(value, str)
        or not re.match(r"\s*[\[({]\s*['\"]|\[\d*\]", value)
    ):
        return False
    return isinstance(value_in(value, row), list)


def names_in(row: Row, column: str, several: bool) -> list[str]:
    value = cell_in(row, column)
    if several and value is not None and not isinstance(value, list | dict):
        value = _labels_in_text(str(value).strip(), row)
    if not several and (isinstance(value, list | dict) or _spells_a_list(value, row)):
        raise UsageError(f"{row.place} has several labels. For those, use --task multi-label.")
    labels = [x for x in (value if isinstance(value, list) else [value]) if x is not None]
    if any(isinstance(label, list | tuple | dict) for label in labels):
        raise UsageError(
            f"{row.place} has a mapping or nested lists under {column!r}. List only the labels "
            'that apply, as in ["billing", "urgent"].'
        )
    if classes := declared_classes(row, column):
        names = [_declared_name(int(label), classes, row) for label in labels]
    else:
        names = list(filter(None, map(_name, labels)))
    if not names and not several:
        raise UsageError(f"{row.place} has no {column}. Fill it in, or delete the row.")
    return names


def classes_among(labelled: Iterable[tuple[Row, list[str]]], column: str) -> tuple[str, ...]:
    """From each row and its labels: those that the file declares, or else all, sorted."""
    counts: collections.Counter[str] = collections.Counter()
    places: dict[str, str] = {}
    declared = None
    for row, names in labelled:
        declared = declared or declared_classes(row, column)
        counts.update(names)
        places.update((name, row.place) for name in names if name not in places)
    if declared is not None:
        return tuple(dict.fromkeys([*declared, *sorted(counts)]))
    if not is_former():
        _check_one_kind(places)
    spellings = collections.defaultdict(list)
    for name, _ in counts.most_common():
        spellings[name.casefold()].append(name)
    if mixed := [" and ".join(found) for found in spellings.values() if len(found) > 1]:
        warn(f"Labels that differ only in case count as one: {first_few(mixed)}.", stacklevel=3)
    numbered = all(re.fullmatch(r"-?\d{1,18}", name) for name in spellings)
    return tuple(spellings[name][0] for name in sorted(spellings, key=int if numbered else None))


def _check_one_kind(places: Mapping[str, str]) -> None:
    """Among numbers or truths, neither a gap nor a second spelling of one is a class."""
    gaps = [name for name in places if re.fullmatch(f"{_ERROR}|{_GAP}", name, re.IGNORECASE)]
    truths = {"true": 1.0, "false": 0.0}
    values = {
        name: truths.get(name.lower(), min(readings_of(name).values(), default=None))
        for name in places
        if name not in gaps
    }
    are_numbers = bool(values) and None not in values.values()
    for name in gaps:
        if are_numbers or re.fullmatch(_ERROR, name, re.IGNORECASE):
            raise UsageError(
                f"{places[name]} has the label {name!r}, which marks a gap. Fill it in, or delete "
                "the row; if it is a class, give it another name."
            )
    first: dict[float | None, str] = {}
    for name, value in values.items() if are_numbers else ():
        if (other := first.setdefault(value, name)).lower() != name.lower():
            raise UsageError(
                f"{places[name]} has the label {name!r}, and {places[other]} has {other!r}, which "
                "is the same number. Spell them alike; or if they are two classes, use words."
            )


def indices_of(classes: Sequence[str]) -> dict[str, int]:
    """By their names, also in lower case."""
    exact = {name: index for index, name in enumerate(classes)}
    return {name.casefold(): index for name, index in exact.items()} | exact


def index_of(name: str, indices: Mapping[str, int], row: Row) -> int:
    if (index := indices.get(name, indices.get(name.casefold()))) is None:
        classes = {index: name for name, index in indices.items()}.values()
        raise UsageError(
            f"{row.place} has the label {name!r}, which is not among the classes "
            f"{first_few(classes, 10)}. Correct it, or add rows of it to the training data."
        )
    return index
