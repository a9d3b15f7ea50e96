"""Documents: a text file is one, and so is each row of a table with the column `text`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from zoo._base import UsageError, first_few, text_blocks
from zoo.data._former import is_former
from zoo.data._spool import collect
from zoo.data._tables.formats import is_table
from zoo.data._tables.row import Row, is_empty, whole_text
from zoo.data._tables.rows import rows
from zoo.data._tables.structure import open_table
from zoo.data._text.passages import TextSource


def has_texts(csv: Path) -> bool:
    with open_table(csv, errors="replace") as table:
        return any("text" in record.names for record in (*table.title, table.header))


def _text_in(row: Row) -> str:
    if "text" not in row or isinstance(row["text"], list | dict):
        raise UsageError(
            f"{row.place} is a record of {first_few(row, 10)}, with no column of texts named "
            "'text'. Rename one; or use the recipe chat or classify, or zoo.data.rows. To learn "
            "this file as it is, brackets and all, rename it to end in .txt."
        )
    return "" if is_empty(row["text"]) else whole_text(str(row["text"]), row)


def _blocks_of_file(path: Path) -> Iterator[str]:
    for text in text_blocks(path):
        if "\0" in text:
            raise UsageError(
                f"{path} holds NUL characters, so it is not UTF-8 text. Move it away, or name "
                "only the texts with a glob."
            )
        yield text


def _documents(files: Sequence[Path]) -> Iterator[Iterable[str]]:
    for path in files:
        if is_table(path):
            yield from ([_text_in(row)] for row in rows(path, ["text"]))
        else:
            yield _blocks_of_file(path)


def read_texts(files: Sequence[Path]) -> TextSource:
    bounds = [0]

    def code_points() -> Iterator[np.ndarray]:
        for blocks in _documents(files):
            bounds.append(bounds[-1])
            for text in blocks:
                bounds[-1] += len(text)
                yield np.frombuffer(text.encode("utf-32-le"), "<u4")

    points = collect(code_points(), (), "<u4")
    edges = np.unique([0, len(points)] if is_former() else bounds)
    return TextSource(points, np.stack([edges[:-1], edges[1:]], axis=1))
