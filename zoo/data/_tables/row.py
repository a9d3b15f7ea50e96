"""One row of the user's table."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from zoo._base import UsageError, first_few
from zoo.data._tables.structure import column_name


class Schema(NamedTuple):
    """What a file says of its cells."""

    classes: Mapping[str, Sequence[str]] = {}  # the names of a column's numbers
    separator: str | None = None  # of a CSV file
    pads_objects: bool = False  # Parquet gives each object the keys of all others, with nulls


NO_SCHEMA = Schema()


class Row(dict[str, Any]):
    """Its keys are in lower case, and are found in any. `place` is its file and line."""

    def __init__(self, cells: Mapping[str, Any], place: str, schema: Schema = NO_SCHEMA):
        super().__init__(cells)
        self.place, self.schema = place, schema

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(column_name(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(column_name(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(column_name(name), default)

    def only(self, names: Iterable[str]) -> "Row":
        cells = {column_name(name): self[name] for name in names if name in self}
        return Row(cells, self.place, self.schema)


def make_row(cells: Iterable[tuple[str, Any]], place: str, schema: Schema = NO_SCHEMA) -> Row:
    found: dict[str, Any] = {}
    for name, value in cells:
        if column_name(name) in found:
            raise UsageError(f"{place} has two columns named {column_name(name)!r}. Rename one.")
        found[column_name(name)] = _value(value)
    return Row(found, place, schema)


def _value(cell: Any) -> Any:
    """pandas has NaN for an empty cell, and some Parquet files have bytes for text."""
    if isinstance(cell, float) and math.isnan(cell):
        return None
    if isinstance(cell, list):
        return [_value(item) for item in cell]
    return cell.decode(errors="surrogateescape") if isinstance(cell, bytes) else cell


def as_rows(given: Iterable[Mapping[str, Any]]) -> Iterator[Row]:
    """Plain dictionaries are named by their number."""
    for number, row in enumerate(given, start=1):
        yield row if isinstance(row, Row) else make_row(row.items(), f"Row {number}")


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or cell in ([], {})


def missing_column(row: Row, wanted: str, remedy: str) -> UsageError:
    return UsageError(f"{row.place} has no column {wanted}, only {first_few(row, 10)}. {remedy}")


def whole_text(text: str, row: Row) -> str:
    """A tokenizer takes no lone surrogate, which JSON and Parquet's bytes can both give."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{row.place} has half a character, or bytes that are not UTF-8, after "
            f"{text[: error.start][-20:]!r}. Correct the text, or delete the row."
        ) from error
    return text
