"""The text of files."""

import io
import math
from collections.abc import Iterator
from pathlib import Path

import webencodings

from zoo._base.errors import UsageError
from zoo._base.storage import open_bytes

LONGEST_ROW = 2**24  # characters, of a line and of a table's row


def text_blocks(path: Path, errors: str = "strict") -> Iterator[str]:
    """UTF-8, or UTF-16 with a byte-order mark, with every line ending as a newline."""
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    with open_bytes(path) as file:
        try:
            blocks, _ = webencodings.iter_decode(
                iter(lambda: file.read(2**18), b""), "utf-8", errors
            )
            for block in map(newlines.decode, blocks):
                yield block
                line += block.count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise UsageError(f"{path}, line {line}, is not UTF-8. Save it as UTF-8.") from error
    yield newlines.decode("", final=True)


def text_lines(path: Path, errors: str = "strict") -> Iterator[str]:
    """With their newlines."""
    pieces: list[str] = []  # of the line that has not ended yet
    length, number = 0, 1
    for block in text_blocks(path, errors):
        *ends, rest = block.split("\n")
        if length + len(ends[0] if ends else rest) > LONGEST_ROW:  # a block is far shorter
            raise row_too_long(f"{path}, line {number},")
        if ends:
            ends[0] = "".join([*pieces, ends[0]])
            yield from (line + "\n" for line in ends)
            pieces, length, number = [], 0, number + len(ends)
        pieces.append(rest)
        length += len(rest)
    if length:
        yield "".join(pieces)


def row_too_long(place: str) -> UsageError:
    return UsageError(
        f"{place} has more than {LONGEST_ROW:,} characters, the limit of a row. Cut it into "
        "several, or delete it."
    )


def read_text(path: Path, longest: float = math.inf) -> str:
    blocks, length = [], 0
    for block in text_blocks(path):
        blocks.append(block)
        if (length := length + len(block)) > longest:
            raise UsageError(
                f"{path} has more than {longest:,} characters, the limit for such a file. Check "
                "that it is the right one."
            )
    return "".join(blocks)
