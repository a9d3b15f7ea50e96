"""The structure of a CSV file: its separator, its header and its records.

The header is the first record that has a column asked for, or else the first that is as wide as
the table. Nothing here looks at what a cell means.
"""

import collections
import contextlib
import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zoo._base import LONGEST_ROW, UsageError, first_few, row_too_long, text_lines

_SEPARATORS = "\t;|,"  # of two that fit alike, the one that texts and numbers hold less often
_NO_SEPARATOR = "\x1f"  # for a single column, whose texts need no quotes around their commas
_LINES, _CHARACTERS = 200, 2**22  # from which the structure is told
BLANK = " \t\n\x1a\xa0\ufeff"


def column_name(name: object) -> str:
    """Names are compared without regard to case or to spaces around them."""
    return str(name).strip(BLANK).lower()


class Record(NamedTuple):
    line: int  # its first
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [column_name(cell) for cell in self.cells]

    @property
    def last_line(self) -> int:
        return self.line + sum(cell.count("\n") for cell in self.cells)

    @property
    def width(self) -> int:
        """Up to its last cell that is not blank."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip(BLANK):
            width -= 1
        return width


class Table(NamedTuple):
    separator: str
    title: list[Record]
    header: Record  # or in a table without one, the first row
    rows: Iterator[Record]  # all below it that are not blank


@contextlib.contextmanager
def open_table(
    path: Path, asked: Collection[str] = (), errors: str = "strict", quoted: bool = True
) -> Iterator[Table]:
    """`asked` has names of columns, of which the header should have at least one.

    Unless the file is `quoted`, a quote in a row is a character like any other.
    """
    with _long_cells(), contextlib.closing(text_lines(path, errors)) as lines:  # type: ignore[type-var]
        head = _first_lines(lines)
        readings = [_read_with(separator, head, asked, path) for separator in _SEPARATORS]
        readings = [reading for reading in readings if not _contradicts_the_suffix(reading, path)]
        best = max(readings, key=lambda reading: reading.fit)
        if best.header is None:
            raise UsageError(f"{path} is empty.")
        _check_one_reading(best, best.header, asked, path)
        separator = best.separator if len(best.header.cells) > 1 else _NO_SEPARATOR
        line = best.header.line
        options = {"strict": True, "quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE}
        records = _records(itertools.chain(head, lines), separator, path, line, **options)
        title = [record for record in best.records if record.line < line]
        yield Table(separator, title, next(records), records)


def _first_lines(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) == _LINES or (size > _CHARACTERS and len(head) > 20):
            break
    return head


def _records(
    lines: Iterable[str], separator: str, path: Path, first: int = 1, **options: Any
) -> Iterator[Record]:
    """Those that are not blank, from the line `first` on."""
    lines, line = itertools.islice(lines, first - 1, None), first
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **options)
    try:
        for cells in reader:
            if (record := Record(line, cells)).width:
                yield record
            line = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise row_too_long(
                f"{path}, line {line}, with the lines that its quotes take in,"
            ) from error
        raise UsageError(
            f"{path}, line {line}, is not CSV: {error}. Put quotes around a text that holds any, "
            'and write each of its own twice, as in "a ""quoted"" word".'
        ) from error


class _Reading(NamedTuple):
    """The start of a file, as one separator cuts it."""

    separator: str
    records: list[Record]
    wide: list[Record]  # those that are as wide as the table
    header: Record | None
    fit: tuple[int, int]  # whether the header has a column asked for; how many records are alike


def _read_with(separator: str, head: list[str], asked: Collection[str], path: Path) -> _Reading:
    records = list(_records(head, separator, path))
    cut = [record for record in records if len(record.cells) > 1]
    if 2 * len(cut) < len(records):
        cut = []  # a few texts of a single column hold the separator
    widths = collections.Counter(max(record.width, 2) for record in cut)
    width = min(widths, key=lambda width: (-widths[width], width), default=1)
    wide = [record for record in records if record.width >= width]
    alike = max(collections.Counter(len(record.cells) for record in cut).values(), default=0)
    for rank, candidates in ((2, wide if cut else []), (1, records)):
        for record in candidates:
            if not set(asked).isdisjoint(record.names):
                several = len(record.cells) > 1
                return _Reading(separator, records, wide, record, (rank + several, alike))
    header = next(iter(_below_a_title(records, wide) or records), None)
    return _Reading(separator, records, wide, header, (0, alike))


def _contradicts_the_suffix(reading: _Reading, path: Path) -> bool:
    """A .tsv file of one column leaves its texts' commas without quotes. Its header is no title."""
    has_title = bool(reading.records) and len(reading.records[0].cells) == 1
    is_guessed = reading.separator != "\t" and not reading.fit[0]
    return ".tsv" in path.suffixes and has_title and is_guessed


def _below_a_title(records: list[Record], wide: list[Record]) -> list[Record]:
    """A title may be as wide as the table by chance. A subtitle and an empty line show it up."""
    if len(wide) > 2 and wide[0] == records[0] and len(records[1].cells) == 1:
        above = records[: records.index(wide[1])]
        if wide[1].line > above[-1].line + 1 and len(above) > 1:
            return wide[1:]
    return wide


def _check_one_reading(
    reading: _Reading, header: Record, asked: Collection[str], path: Path
) -> None:
    """A name may as well be a cell that happens to say it, or a word of a title."""
    named = set(asked).intersection(header.names)
    for record in reading.wide:
        is_title = record.width == 1 and follows_a_gap(header, reading.records)
        if record.line < header.line and len(named) == 1 and not is_title:
            raise two_readings(path, record, header)
        fits_better = 0 < len(named) < len(set(asked).intersection(record.names))
        if record.line > header.line and fits_better and follows_a_gap(record, reading.records):
            raise two_readings(path, header, record)


def follows_a_gap(record: Record, records: Iterable[Record]) -> bool:
    """Whether the line above it is empty."""
    return all(other.last_line != record.line - 1 for other in records)


def two_readings(path: Path, upper: Record, lower: Record) -> UsageError:
    return UsageError(
        f"{path} has two readings. Its header may be line {upper.line}, which has "
        f"{first_few(upper.names)}; or line {lower.line}, below a title. Name the column that you "
        "mean, put quotes around texts that hold a separator, or delete the title."
    )


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    """Python's limit is the whole process's, and is less than a long document."""
    before = csv.field_size_limit(LONGEST_ROW)
    try:
        yield
    finally:
        csv.field_size_limit(before)
