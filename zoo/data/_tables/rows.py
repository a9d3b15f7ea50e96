"""Tables of the user's own: JSON Lines, CSV and Parquet."""

import contextlib
import dataclasses
import glob
import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zoo._base import (
    LONGEST_ROW,
    BeyondLimitsError,
    UsageError,
    as_named,
    first_few,
    parse_json,
    plural,
    read_text,
    readable,
    row_too_long,
    text_blocks,
    text_lines,
)
from zoo.data._source import AbstractSource, checksum, evenly_spaced
from zoo.data._spool import Ragged
from zoo.data._tables.csv_rows import csv_rows
from zoo.data._tables.structure import column_name

Found = tuple[str, Iterable[tuple[str, Any]]]  # where a row is in its file, and its cells


class Row(dict[str, Any]):
    """Its keys are in lower case, and are found in any. `place` is its file and line."""

    def __init__(self, cells: Mapping[str, Any], place: str):
        super().__init__(cells)
        self.place = place

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(column_name(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(column_name(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(column_name(name), default)


def as_rows(given: Iterable[Mapping[str, Any]]) -> Iterator[Row]:
    """Plain dictionaries are named by their number."""
    for number, row in enumerate(given, start=1):
        yield row if isinstance(row, Row) else _row(row.items(), f"Row {number}")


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


@dataclasses.dataclass(frozen=True, eq=False)
class RowSource(AbstractSource):
    """What `rows` gives: a dictionary for each row, by index or in a loop."""

    stored: Ragged  # each row's place and cells, as JSON
    chosen: np.ndarray

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> Row:
        place, cells = json.loads(self.stored[self.chosen[index]].tobytes())
        return Row(cells, place)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<{plural(len(self), 'row')}>"

    def fingerprint(self) -> int:
        return checksum(
            json.dumps(self[index]).encode() for index in evenly_spaced(len(self), 4096)
        )

    def split(self, held_out: float = 0.1) -> tuple["RowSource", "RowSource"]:
        """Rows to train on and rows to evaluate on, drawn at random but the same each time.

        Args:
            held_out: the share to evaluate on. It is at least one row.
        """
        count = max(round(held_out * len(self)), 1)
        if not 0 < held_out < 1 or count >= len(self):
            raise UsageError(
                f"Cannot hold out {held_out:.0%} of {plural(len(self), 'row')} and train on the "
                "rest. Give more rows, or a share between 0 and 1."
            )
        drawn = self.chosen[np.random.RandomState(0).permutation(len(self))]
        train, rest = np.sort(drawn[count:]), np.sort(drawn[:count])
        return RowSource(self.stored, train), RowSource(self.stored, rest)


def rows(path: str | os.PathLike[str], columns: Sequence[str] = ()) -> RowSource:
    """The rows of a table, as dictionaries whose keys are in lower case.

    A large table is kept in a temporary file, and costs 16 bytes of memory a row.

    Args:
        path: a .jsonl, .csv, .tsv or .parquet file, or a glob of them, here or at a gs:// URL.
            Text may be gzipped. A .json file may also hold one list, which is read whole.
        columns: names that the header of a CSV file is expected to have. It is the first record
            with any of them, or else the first that is as wide as the table.
    """
    local = readable(path)
    files = [local] if local.exists() else sorted(map(Path, glob.glob(str(local))))
    if not files or any(file.is_dir() for file in files):
        raise UsageError(f"{path} is no file. Give a .jsonl, .csv or .parquet file, or a glob.")
    expected = {column_name(name) for name in columns}

    def encoded() -> Iterator[np.ndarray]:
        for file in files:
            for where, cells in _read(file, expected):
                row = _row(cells, f"{as_named(str(file))}, {where},")
                text = json.dumps([row.place, row], default=str)
                if len(text) > LONGEST_ROW and _characters_in(row) > LONGEST_ROW:
                    raise row_too_long(row.place)
                yield np.frombuffer(text.encode(), np.uint8)

    stored = Ragged.collect(encoded(), (), np.uint8)
    if not len(stored):
        raise UsageError(f"{path} has no rows. A CSV file needs a header, and rows below it.")
    return RowSource(stored, np.arange(len(stored)))


def _characters_in(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters_in, value.values() if isinstance(value, dict) else value))
    return len(str(value))


def json_in(cell: str, row: Row) -> Any:
    """A CSV file holds a list as JSON. None if the text is not JSON."""
    try:
        return parse_json(cell)
    except json.JSONDecodeError:
        return None
    except BeyondLimitsError as error:
        raise UsageError(f"{row.place} {error}. Correct the row, or delete it.") from error


def _row(cells: Iterable[tuple[str, Any]], place: str) -> Row:
    found: dict[str, Any] = {}
    for name, value in cells:
        if column_name(name) in found:
            raise UsageError(f"{place} has two columns named {column_name(name)!r}. Rename one.")
        found[column_name(name)] = _value(value)
    return Row(found, place)


def _value(cell: Any) -> Any:
    """pandas has NaN for an empty cell, and some Parquet files have bytes for text."""
    if isinstance(cell, float) and math.isnan(cell):
        return None
    if isinstance(cell, list):
        return [_value(item) for item in cell]
    return cell.decode(errors="surrogateescape") if isinstance(cell, bytes) else cell


def _read(path: Path, expected: Collection[str]) -> Iterator[Found]:
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind in (".parquet", ".pq"):
        return _parquet_rows(path)
    if kind == ".json" and _starts_a_list(path):
        return _listed_rows(path)
    if kind in (".jsonl", ".ndjson", ".json"):
        return _json_lines(path)
    if kind in (".csv", ".tsv", ".txt"):
        return csv_rows(path, expected)
    raise UsageError(f"{path} is not a .jsonl, .csv, .tsv or .parquet file. Save it as one.")


def _starts_a_list(path: Path) -> bool:
    with contextlib.closing(text_blocks(path)) as blocks:  # type: ignore[type-var]
        return next(filter(None, map(str.strip, blocks)), "").startswith("[")


def _parsed(text: str, path: Path, line: int | None) -> Any:
    """Of one line, or of the whole file."""
    try:
        return parse_json(text.rstrip())
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path}, line {line or error.lineno}, is not JSON: {error.msg} at character "
            f"{error.colno}. Write each row as one object on a line of its own."
        ) from error
    except BeyondLimitsError as error:
        line = line or error.line_in(text)
        raise UsageError(f"{path}, line {line}, {error}. Correct the row, or delete it.") from error


def _cells(value: Any, path: Path, where: str) -> Found:
    if not isinstance(value, dict):
        raise UsageError(f'{path}, {where}, is not an object with names, such as {{"text": ...}}.')
    return where, value.items()


def _json_lines(path: Path) -> Iterator[Found]:
    for line, text in enumerate(text_lines(path), start=1):
        if text := text.strip(" \t\n\x1a\xa0\ufeff"):
            yield _cells(_parsed(text, path, line), path, f"line {line}")


def _listed_rows(path: Path) -> Iterator[Found]:
    for number, value in enumerate(_parsed(read_text(path), path, None), start=1):
        yield _cells(value, path, f"item {number}")


def _parquet_rows(path: Path) -> Iterator[Found]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UsageError("Parquet needs pyarrow: install shardzoo's extra `parquet`.") from error
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            found = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(found, start=1):
                yield f"row {number}", row.items()
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file ({error}). Save it again.") from error
