"""CSV files of text, as cells under their columns' names."""

import collections
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from zoo._base import UsageError, first_few
from zoo.data._former import is_former
from zoo.data._tables.row import Schema
from zoo.data._tables.structure import BLANK, Record, follows_a_gap, open_table, two_readings

Cell = tuple[str, str]  # its column, and its text


def csv_rows(path: Path, asked: Collection[str]) -> Iterator[tuple[str, list[Cell], Schema]]:
    """Where each row is, and its cells."""
    quoted = is_former() or not _is_unquoted(path, asked)
    with open_table(path, asked, quoted=quoted) as (separator, title, header, rows):
        schema = Schema(separator=separator)
        names = header.names
        # What looks like a title may be the header of rows whose separators lack quotes.
        is_unsure = title and set(asked).isdisjoint(names) and not follows_a_gap(header, title)
        for row in rows:
            if is_unsure and (len(title) > 2 or title[-1].width > 1 or len(row.cells) == 1):
                raise two_readings(path, title[0], header)
            if row.names == names and len(names) > 1:  # where files were joined
                continue
            if separator == "\t" and _takes_in_rows(row, len(names)) and not is_former():
                raise UsageError(
                    f"{path} has two readings. Line {row.line} opens a quote that may take in the "
                    "lines below it, or those may be rows. Give every line all its tabs, which "
                    "makes each a row; or save the file with commas."
                )
            named = list(itertools.zip_longest(names, map(_trimmed, row.cells), fillvalue=""))
            # A column without a name may come first, where pandas writes its index.
            if any(cell and not name for name, cell in named[1:]):
                raise UsageError(
                    f"{path}, line {row.line}, has more values than the header in line "
                    f"{header.line} has names ({first_few(filter(None, names))}). Put quotes "
                    f"around a text that holds {separator!r}, and give every column a name."
                )
            yield f"line {row.line}", [(name, cell) for name, cell in named if name], schema


def _is_unquoted(path: Path, asked: Collection[str]) -> bool:
    """With tabs, lines that all have the header's number are rows, whatever their quotes say."""
    with open_table(path, asked, quoted=False) as (separator, _, header, lines):
        width = len(header.cells)
        if (separator == "\t") != (width > 1) or (width == 1 and ".tsv" not in path.suffixes):
            return False
        is_misquoted = False
        for line in lines:
            if len(line.cells) != width:
                return False
            is_misquoted = is_misquoted or any(map(_is_misquoted, line.cells))
    return is_misquoted and (width > 1 or not _reads_with_quotes(path, asked))


def _is_misquoted(cell: str) -> bool:
    return cell.startswith('"') and not re.fullmatch(r'"(?:[^"]++|"")*+"', cell)


def _reads_with_quotes(path: Path, asked: Collection[str]) -> bool:
    try:
        with open_table(path, asked) as table:
            collections.deque(table.rows, 0)
    except UsageError:
        return False
    return True


def _trimmed(cell: str) -> str:
    """A cell with an indent or with several lines was in quotes, so its spaces are meant."""
    trimmed = cell.strip(BLANK)
    return cell if trimmed and (cell.startswith(" ") or "\n" in cell) else trimmed


def _takes_in_rows(row: Record, width: int) -> bool:
    """Many files with tabs quote nothing, so two texts' own quotes may join the rows between."""
    return any(
        "\n\t" not in cell and cell.count("\t") == (width - 1) * cell.count("\n") > 0
        for cell in row.cells
    )
