"""The rows of one file, whatever its format."""

import contextlib
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from zoo._base import BeyondLimitsError, UsageError, parse_json, read_text, text_blocks, text_lines
from zoo.data._tables.csv_rows import csv_rows
from zoo.data._tables.parquet import parquet_rows
from zoo.data._tables.row import NO_SCHEMA, Schema

# Where a row is in its file, its cells, and what the file says of them.
Found = tuple[str, Iterable[tuple[str, Any]], Schema]

PARQUET, JSON, CSV = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")


def suffix_of(file: str | Path) -> str:
    return Path(Path(file).name.lower().removesuffix(".gz")).suffix


def is_table(file: str | Path) -> bool:
    return suffix_of(file) in PARQUET + JSON + CSV


def rows_in(path: Path, expected: Collection[str]) -> Iterator[Found]:
    kind = suffix_of(path)
    if kind in PARQUET:
        return ((where, cells.items(), schema) for where, cells, schema in parquet_rows(path))
    if kind == ".json" and _starts_a_list(path):
        return _listed_rows(path)
    if kind in JSON:
        return _json_lines(path)
    if kind in (*CSV, ".txt"):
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
    return where, value.items(), NO_SCHEMA


def _json_lines(path: Path) -> Iterator[Found]:
    for line, text in enumerate(text_lines(path), start=1):
        if text := text.strip(" \t\n\x1a\xa0\ufeff"):
            yield _cells(_parsed(text, path, line), path, f"line {line}")


def _listed_rows(path: Path) -> Iterator[Found]:
    for number, value in enumerate(_parsed(read_text(path), path, None), start=1):
        yield _cells(value, path, f"item {number}")
