"""The text of files."""

import io
from collections.abc import Iterator
from pathlib import Path

import webencodings

from zoo._errors import UsageError
from zoo._storage import open_bytes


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
    rest = ""
    for block in text_blocks(path, errors):
        *lines, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in lines)
    if rest:
        yield rest


def read_text(path: Path) -> str:
    return "".join(text_blocks(path))
