"""CSV files of text, under a header."""

import contextlib
import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from zoo._errors import UsageError, first_few, warn
from zoo._text import LONGEST_ROW, row_too_long, text_lines

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose texts need no quotes around their commas
_PREAMBLE = 20  # rows of titles and notes that may come before the header
_LONGEST = 2**16  # characters of a line that may be the header
_BLANK = " \t\n\x1a\xa0\ufeff"

Record = tuple[int, list[str]]  # its first line, and its cells
Cell = tuple[str, str]  # its column, and its text


def column_name(name: object) -> str:
    """Names are compared without regard to case or to spaces around them."""
    return str(name).strip(_BLANK).lower()


class _Header(NamedTuple):
    separator: str
    line: int
    names: list[str]


def _records(lines: Iterable[str], separator: str, path: Path, first: int = 1) -> Iterator[Record]:
    """Those that are not blank."""
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), first
    try:
        for cells in reader:
            if any(cell.strip(_BLANK) for cell in cells):
                yield line, cells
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


def _first_lines(path: Path) -> list[str]:
    with contextlib.closing(text_lines(path)) as lines:  # type: ignore[type-var]
        return list(itertools.islice(lines, 10 * _PREAMBLE))


def _header_by_names(head: list[str], expected: Collection[str]) -> _Header | None:
    """The first line that has the most of the expected names as cells, under any separator."""
    best, most = None, 0
    for line, text in enumerate(head[:_PREAMBLE], start=1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([text[:_LONGEST]], delimiter=separator, skipinitialspace=True))
            names = [column_name(cell) for cell in cells]
            if (found := len(set(names) & set(expected))) > most:
                best, most = _Header(separator, line, names), found
    return best


def _header_by_shape(head: list[str], path: Path) -> _Header | None:
    """The first row with several names, which is as wide as most of the rows below it."""
    found = []
    for separator in _SEPARATORS:
        records = []
        with contextlib.suppress(UsageError):  # it may not be the separator, or cut inside a text
            for record in _records(head, separator, path):
                records.append(record)
        for at, (line, cells) in enumerate(records[:_PREAMBLE]):
            names, below = [column_name(cell) for cell in cells], records[at + 1 :]
            as_wide = sum(len(row) == len(names) for _, row in below)
            if sum(map(bool, names)) > 1 and 2 * as_wide > len(below):
                found.append(_Header(separator, line, names))
                break
    return min(found, key=lambda header: (header.line, -len(header.names)), default=None)


def _find_header(path: Path, expected: Collection[str]) -> _Header:
    head = _first_lines(path)
    header = _header_by_names(head, expected) or _header_by_shape(head, path)
    if header is None:  # a single column
        for line, cells in _records(head, _NO_SEPARATOR, path):
            return _Header(_NO_SEPARATOR, line, [column_name(cells[0])])
        raise UsageError(f"{path} is empty.")
    return header._replace(separator=_NO_SEPARATOR) if len(header.names) == 1 else header


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    """Python's limit is the whole process's, and is less than a long document."""
    before = csv.field_size_limit(LONGEST_ROW)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _trimmed(cell: str) -> str:
    """A cell with an indent or with several lines was in quotes, so its spaces are meant."""
    trimmed = cell.strip(_BLANK)
    return cell if trimmed and (cell.startswith(" ") or "\n" in cell) else trimmed


def _holds_rows(cell: str, width: int) -> bool:
    """Many files with tabs quote nothing, so two texts' own quotes may join the rows between."""
    return "\n\t" not in cell and cell.count("\t") == (width - 1) * cell.count("\n") > 0


def delimited_rows(path: Path, expected: Collection[str]) -> Iterator[tuple[int, list[Cell]]]:
    """Each row's first line, and its cells with their columns' names."""
    with _long_cells(), contextlib.closing(text_lines(path)) as lines:  # type: ignore[type-var]
        separator, header_line, names = _find_header(path, expected)
        below = itertools.islice(lines, header_line, None)
        for line, cells in _records(below, separator, path, header_line + 1):
            if [column_name(cell) for cell in cells] == names:  # where files were joined
                if len(names) == 1:
                    warn(f"{path}, line {line}, repeats the header, and is skipped.", stacklevel=1)
                continue
            if separator == "\t" and any(_holds_rows(cell, len(names)) for cell in cells):
                warn(
                    f"{path}, line {line}, opens a quote that takes in the rows below it. If they "
                    'are rows of their own, write a text\'s quotes as in """quoted"" word".',
                    stacklevel=1,
                )
            named = list(itertools.zip_longest(names, map(_trimmed, cells), fillvalue=""))
            # A column without a name may come first, where pandas writes its index.
            if any(cell and not name for name, cell in named[1:]):
                raise UsageError(
                    f"{path}, line {line}, has more values than the header in line {header_line} "
                    f"has names ({first_few(filter(None, names))}). Put quotes around a text that "
                    f"holds {separator!r}, and give every column a name."
                )
            yield line, [(name, cell) for name, cell in named if name]
