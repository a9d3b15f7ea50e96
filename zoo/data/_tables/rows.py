"""Tables of the user's own: JSON Lines, CSV and Parquet."""

import dataclasses
import glob
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zoo._base import (
    LONGEST_ROW,
    UsageError,
    as_named,
    first_few,
    plural,
    readable,
    row_too_long,
    text_lines,
)
from zoo.data._files import files_under, without_notices
from zoo.data._held_out import digest, held_out_among
from zoo.data._source import AbstractSource, checksum, evenly_spaced
from zoo.data._split_names import splits_of_files
from zoo.data._spool import Ragged
from zoo.data._tables.conll import conll_rows
from zoo.data._tables.formats import Found, is_table, rows_in, suffix_of
from zoo.data._tables.parquet import partitions_of
from zoo.data._tables.row import Row, Schema, make_row
from zoo.data._tables.structure import column_name

_NUMBERING = ("id", "idx", "index", "unnamed: 0", "__index_level_0__")


@dataclasses.dataclass(frozen=True, eq=False)
class RowSource(AbstractSource):
    """What `rows` gives: a dictionary for each row, by index or in a loop.

    Attributes:
        stored: each row's place, cells and the index of its schema, as JSON.
        schemas: what each file says of its columns, such as the names of classes.
        chosen: the stored rows that belong to this part of a split, in order.
    """

    stored: Ragged
    schemas: Sequence[Schema]
    chosen: np.ndarray

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> Row:
        place, cells, schema = json.loads(self.stored[self.chosen[index]].tobytes())
        return Row(cells, place, self.schemas[schema])

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<{plural(len(self), 'row')}>"

    def fingerprint(self) -> int:
        return checksum(
            json.dumps(self[index]).encode() for index in evenly_spaced(len(self), 4096)
        )

    def split(
        self, held_out: float = 0.1, by: Sequence[str] = ()
    ) -> tuple["RowSource", "RowSource"]:
        """Rows to train on and rows to evaluate on, drawn at random but the same each time.

        Copies of a row stay on one side.

        Args:
            held_out: the share to evaluate on. It is at least one row.
            by: the columns in which copies are alike; by default all but an `id` or `index`.
        """
        count = max(round(held_out * len(self)), 1)
        if not 0 < held_out < 1 or count >= len(self):
            raise UsageError(
                f"Cannot hold out {held_out:.0%} of {plural(len(self), 'row')} and train on the "
                "rest. Give more rows, or a share between 0 and 1."
            )
        order = np.random.RandomState(0).permutation(len(self))
        is_held = held_out_among((_identity(row, by) for row in self), order, count)
        return self._with(self.chosen[~is_held]), self._with(self.chosen[is_held])

    def _with(self, chosen: np.ndarray) -> "RowSource":
        return dataclasses.replace(self, chosen=chosen)

    def _whole_table(self) -> "RowSource":
        return self._with(np.arange(len(self.stored)))


def _identity(row: Row, columns: Sequence[str]) -> bytes:
    cells = row.only(columns) or row.only(name for name in row if name not in _NUMBERING) or row
    return digest(json.dumps(cells, sort_keys=True).encode())


def rows(
    path: str | os.PathLike[str], columns: Sequence[str] = (), *, conll: bool = False
) -> RowSource:
    """The rows of a table, as dictionaries whose keys are in lower case.

    Commas, semicolons, tabs or bars separate a CSV file's cells, and spaces around an unquoted cell
    are dropped. A folder such as `label=spam/` gives Parquet files a column.
    A large table is kept in a temporary file, and costs 16 bytes of memory a row.

    Args:
        path: a .jsonl, .csv, .tsv or .parquet file, or a folder or glob of them, here or at a
            gs:// URL. Text may be gzipped. A .json file may also hold one list,
            which is read whole.
        columns: names that the header of a CSV file is expected to have. It is the first record
            with any of them, or else the first that is as wide as the table.
        conll: whether a file that is no such table holds a word and its tag on each line. Each
            sentence is then a row, with the first two `columns`, or `tokens` and `tags`.
    """
    local = readable(path)
    files, expected = _files_at(local), {column_name(name) for name in columns}
    if not files or any(file.is_dir() for file in files):
        raise UsageError(
            f"{path} is no file. Give a .jsonl, .csv or .parquet file, or a folder or glob of them."
        )
    schemas: list[Schema] = []

    def encoded() -> Iterator[np.ndarray]:
        for file in files:
            name = as_named(str(file))
            partitions = partitions_of(file, local) if local.is_dir() else {}
            found = _words_in(file, columns) if conll else rows_in(file, expected)
            for where, cells, schema in found:
                row = make_row(cells, f"{name}, {where},")
                row.update(make_row(partitions.items(), row.place) | row)
                if schemas[-1:] != [schema]:
                    schemas.append(schema)
                text = json.dumps([row.place, row, len(schemas) - 1], default=str)
                if len(text) > LONGEST_ROW and _characters_in(row) > LONGEST_ROW:
                    raise row_too_long(row.place)
                yield np.frombuffer(text.encode(), np.uint8)

    stored = Ragged.collect(encoded(), (), np.uint8)
    if not len(stored):
        raise UsageError(f"{path} has no rows. A CSV file needs a header, and rows below it.")
    return RowSource(stored, schemas, np.arange(len(stored)))


def _words_in(file: Path, columns: Sequence[str]) -> Iterator[Found]:
    """CoNLL files are called .tsv too, but have no header."""
    words, tags = columns[:2] if len(columns) > 1 else ("tokens", "tags")
    expected = set(map(column_name, (words, *columns)))
    has_header = is_table(file)
    if suffix_of(file) == ".tsv":
        has_header = not expected.isdisjoint(
            map(column_name, next(text_lines(file), "").split("\t"))
        )
    return rows_in(file, expected) if has_header else conll_rows(file, (words, tags))


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))
    files = without_notices(files_under(path))
    example_of = {split: file for file, split in splits_of_files(files, path).items()}
    if len(example_of) > 1:
        raise UsageError(
            f"{path} holds several splits, as in {first_few(example_of.values())}. Name the files "
            "of one, as with the glob 'train*', and give those of another to --eval-data."
        )
    return list(map(Path, files))


def _characters_in(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters_in, value.values() if isinstance(value, dict) else value))
    return len(str(value))
