"""CSV files of text, as cells under their columns' names."""

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from zoo._base import UsageError, first_few, warn
from zoo.data._tables.structure import BLANK, Record, follows_a_gap, open_table, two_readings

Cell = tuple[str, str]  # its column, and its text


def csv_rows(path: Path, asked: Collection[str]) -> Iterator[tuple[str, list[Cell]]]:
    """Where each row is, and its cells."""
    with open_table(path, asked) as (separator, title, header, rows):
        names = header.names
        # What looks like a title may be the header of rows whose separators lack quotes.
        is_unsure = title and set(asked).isdisjoint(names) and not follows_a_gap(header, title)
        for row in rows:
            if is_unsure and (len(title) > 2 or title[-1].width > 1 or len(row.cells) == 1):
                raise two_readings(path, title[0], header)
            if row.names == names and len(names) > 1:  # where files were joined
                continue
            if separator == "\t" and _takes_in_rows(row, len(names)):
                warn(
                    f"{path}, line {row.line}, opens a quote that takes in the rows below it. If "
                    'they are rows of their own, write a text\'s quotes as in """quoted"" word".',
                    stacklevel=1,
                )
            named = list(itertools.zip_longest(names, map(_trimmed, row.cells), fillvalue=""))
            # A column without a name may come first, where pandas writes its index.
            if any(cell and not name for name, cell in named[1:]):
                raise UsageError(
                    f"{path}, line {row.line}, has more values than the header in line "
                    f"{header.line} has names ({first_few(filter(None, names))}). Put quotes "
                    f"around a text that holds {separator!r}, and give every column a name."
                )
            yield f"line {row.line}", [(name, cell) for name, cell in named if name]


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
