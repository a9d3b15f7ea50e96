"""CSV files with one image a row."""

import array
import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zoo._base import UsageError
from zoo.data._images.arrays import image_shape, refuse_flat_colours
from zoo.data._images.source import MAX_CLASSES, ArrayRecords
from zoo.data._spool import collect
from zoo.data._tables.structure import Record, Table, open_table

_LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category"}
_ID_NAMES = {"", "id", "index", "imageid", "image_id", "unnamed: 0"}
_COLOURS = {"r", "g", "b", "red", "green", "blue"}


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return np.nan


def _is_numeric(cells: list[str]) -> bool:
    return sum(not np.isnan(_number(cell)) for cell in cells) > len(cells) / 2


def _is_header(record: Record) -> bool:
    """pandas numbers its columns 0, 1, 2, ..., which no row of pixels does."""
    names = record.names[: record.width]
    numbered = len(names) > 8 and names[1:-1] in (
        [str(i + first) for i in range(len(names) - 2)] for first in (0, 1)
    )
    return numbered or not _is_numeric(names) or not _LABEL_NAMES.isdisjoint(names)


def _open(path: Path) -> contextlib.AbstractContextManager[Table]:
    # Only names can be other than ASCII, so a byte that is not UTF-8 changes no number.
    return open_table(path, errors="replace")


def _values(path: Path, rows: list[Record], width: int, columns: list[int]) -> np.ndarray:
    for row in rows:
        if row.width != width:
            raise UsageError(f"{path}, line {row.line}, has {row.width} values instead of {width}.")
    table = [[cells[column] for column in columns] for _, cells in rows]
    try:
        return np.array(table, np.float64)
    except ValueError:
        return np.array([[_number(cell) for cell in cells] for cells in table])


def _label_column(path: Path, start: int, width: int) -> int:
    """Without a header: the end whose values are not those of a corner pixel."""
    ends = np.zeros((2, 257), int)  # how often each takes each value, over the whole file
    with _open(path) as table:
        for row in itertools.chain([table.header], table.rows):
            if row.line >= start and row.width == width:
                values = np.nan_to_num([_number(row.cells[0]), _number(row.cells[width - 1])])
                ends[[0, 1], values.clip(0, 256).astype(int)] += 1

    def is_pixel(this: np.ndarray, other: np.ndarray) -> bool:
        constant = bool(max(this[0], this[255]) >= 0.9 * this.sum())
        return constant or bool(this[128:256].any() and not other[32:].any())

    first, last = is_pixel(*ends), is_pixel(*ends[::-1])
    if first == last:
        raise UsageError(
            f"{path} has no header, and its label could be the first column or the last. "
            'Add a header row that names that column "label".'
        )
    return width - 1 if first else 0


def _columns(
    path: Path, header: list[str] | None, first: Record
) -> tuple[int, int | None, int | None]:
    """The number of columns, and which hold the label and the id."""
    width = len(header) if header else first.width
    names = [name.strip().lower() for name in header or []]
    labels = [i for i, name in enumerate(names) if name in _LABEL_NAMES]
    if len(labels) > 1:
        raise UsageError(
            f"{path} has several label columns: {[names[i] for i in labels]}. Keep one."
        )
    id_column = next((i for i, name in enumerate(names) if name in _ID_NAMES), None)
    if not labels and id_column is None and not image_shape((width,)) and image_shape((width - 1,)):
        labels = [_label_column(path, first.line, width)]
    return width, labels[0] if labels else None, id_column


def _by_colour(pixels: list[int], header: list[str]) -> list[list[int]] | None:
    """The red, green and blue columns, if their names tell them apart, as r0 or pixel_0_red do."""
    colours: dict[str, list[int]] = {"r": [], "g": [], "b": []}
    for column in pixels:
        words = set(re.findall(r"[a-z]+", header[column].lower())) & _COLOURS
        if len(words) != 1:
            return None
        colours[words.pop()[0]].append(column)
    return list(colours.values()) if len(set(map(len, colours.values()))) == 1 else None


def _in_image_order(pixels: list[int], header: list[str]) -> list[int]:
    def by_number(columns: list[int]) -> list[int]:
        # Numbered alike, as pixel7 or 1x8, their names say where they belong.
        if len({re.sub(r"\d+", "0", header[column].strip()) for column in columns}) > 1:
            return columns
        return sorted(columns, key=lambda c: [int(n) for n in re.findall(r"\d{1,9}", header[c])])

    planes = map(by_number, _by_colour(pixels, header) or [pixels])
    return [column for pixel in zip(*planes, strict=True) for column in pixel]


def read_csv(path: Path) -> ArrayRecords:
    with _open(path) as table:
        return _read(path, table)


def _header_and_rows(path: Path, table: Table) -> tuple[list[str] | None, Record, Iterator[Record]]:
    """The header if there is one, the first row, and all rows."""
    has_header = _is_header(table.header)
    first = next(table.rows, None) if has_header else table.header
    if first is None:
        raise UsageError(f"{path} holds no examples.")
    if not _is_numeric(first.cells[: first.width]):
        raise UsageError(
            f"{path} holds text, such as {first.cells[0][:40]!r} in line {first.line}, but zoo "
            "reads only pixels here. Texts are for the recipes classify and chat, or zoo.data.rows."
        )
    cut_short = [row for row in table.title if row.width > 2 and not _is_header(row)]
    rows = itertools.chain(cut_short, [first], table.rows)
    if not has_header:
        return None, first, rows
    header = table.header.cells[: table.header.width]
    return header, first, (row for row in rows if row.cells != table.header.cells)  # joined files


def _read(path: Path, table: Table) -> ArrayRecords:
    header, first, rows = _header_and_rows(path, table)
    width, label, id_column = _columns(path, header, first)
    pixels = [column for column in range(width) if column not in (label, id_column)]
    if header:
        pixels = _in_image_order(pixels, header)
    if (shape := image_shape((len(pixels),))) is None:
        raise UsageError(
            f"{path}, line {first.line}, has {len(pixels)} pixel columns, which make no square "
            'image. Keep only the pixels, a column "label" and perhaps a column "id".'
        )
    if shape[2] == 3 and not (header and _by_colour(pixels, header)):
        refuse_flat_colours(path)
    labels, lines = array.array("q"), array.array("q")
    ids: list[str] = []
    columns = pixels if label is None else [*pixels, label]
    most = np.array([255] * len(pixels) + [MAX_CLASSES - 1])[None, : len(columns)]

    def blocks() -> Iterator[np.ndarray]:
        while block := list(itertools.islice(rows, max(2**17 // width, 1))):
            values = _values(path, block, width, columns)
            valid = (values >= 0) & (values <= most) & (values == np.floor(values))
            if not valid.all():
                row, at = np.argwhere(~valid)[0]
                what = "pixel" if at < len(pixels) else "label"
                raise UsageError(
                    f"{path}, line {block[row].line}, has the {what} "
                    f"{block[row].cells[columns[at]]!r} in column {columns[at] + 1}, but it must "
                    f"be a whole number from 0 to {most[0, at]}."
                )
            labels.extend(values[:, -1].astype(int))
            lines.extend(line for line, _ in block)
            ids.extend(cells[id_column].strip() for _, cells in block if id_column is not None)
            yield values[:, : len(pixels)]

    images = collect(blocks(), shape, np.uint8)
    return ArrayRecords(
        path, images, None if label is None else np.array(labels), ids, np.array(lines)
    )
