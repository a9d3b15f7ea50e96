"""CoNLL files: a word and its tag on each line, and an empty line between sentences."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zoo._base import UsageError, plural, text_lines
from zoo.data._tables.row import NO_SCHEMA, Schema

_COMMENT = r"# ?\S+ ?= .*|# id\b.*|# new(doc|par)\b.*"  # but "# O" is a word and its tag
_HEADER = r"(word|token|text|form)s?\s(.*\s)?(ner|(ner[_-]?)?tags?|labels?)"


def conll_rows(
    path: Path, names: tuple[str, str]
) -> Iterator[tuple[str, list[tuple[str, Any]], Schema]]:
    """A row for each sentence, with its words and its tags under these `names`."""
    words, tags, first, width = list[str](), list[str](), 0, None
    for number, line in enumerate(itertools.chain(text_lines(path), [""]), start=1):
        line = line.strip(" \t\r\n\x1a\ufeff")
        if not line or line.startswith("-DOCSTART-"):
            if words:
                yield f"line {first}", [(names[0], words), (names[1], tags)], NO_SCHEMA
            words, tags = [], []
            continue
        is_header = number == 1 and re.fullmatch(_HEADER, line.lower())
        if is_header or (not words and re.fullmatch(_COMMENT, line)):
            continue
        cells = [cell.strip(" ") for cell in re.split("\t+" if "\t" in line else " +", line)]
        if len(cells) < 2 or len(cells) != (width := width or len(cells)):
            raise UsageError(
                f"{path}, line {number}, has {plural(len(cells), 'column')}, but needs "
                f"{max(width or 2, 2)}: a word first, and its tag last. Correct it, or save the "
                "table as JSON Lines."
            )
        if ".conllu" in path.suffixes and len(cells) == 10:
            if not cells[0].isdecimal():  # several words, or one that is only implied
                continue
            cells = [cells[1], cells[3]]
        first = first if words else number
        words.append(cells[0])
        tags.append(cells[-1])
