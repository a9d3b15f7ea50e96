"""The texts that a command is given: as they are, in text files, or in tables."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from zoo import data
from zoo._base import UsageError, read_text, readable

T = TypeVar("T")


def texts_given(inputs: Sequence[str], column: str, by_lines: bool) -> list[tuple[data.Row, str]]:
    """A text file is one text, or `by_lines` one for each line."""
    texts, found = data.TextFormat(column), list[tuple[data.Row, str]]()
    for number, given in enumerate(inputs, 1):
        if data.is_table(given) or os.path.isdir(given):
            found += [(row, texts.texts_in(row)[0] or "") for row in data.rows(given, [column])]
        elif os.path.exists(given) or given.startswith("gs://"):
            whole = read_text(readable(given))
            lines = enumerate(whole.removesuffix("\n").split("\n"), 1)
            parts = [(f"{given}, line {i}", x) for i, x in lines] if by_lines else [(given, whole)]
            found += [(data.Row({}, place), text) for place, text in parts]
        elif by_lines or (given.endswith(".txt") and " " not in given):
            raise UsageError(f"{given} is no file. Give a table, or a text file.")
        else:
            found.append((data.Row({}, f"text {number}"), given))
    return found


def name_of(row: data.Row) -> str:
    return row.place.rstrip(",") if row.get("id") in (None, "") else str(row["id"])


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while group := list(itertools.islice(rest, size)):
        yield group
