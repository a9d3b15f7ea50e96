"""Text files, and windows of their tokens."""

import codecs
import dataclasses
import functools
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zoo._errors import UsageError, check_count
from zoo.data._arrays import open_bytes, readable
from zoo.data._rows import Rows, collect
from zoo.data._source import Source
from zoo.data._tokenizer import Tokenizer

_PASSAGE = 2**16  # characters


def _blocks(path: Path) -> Iterator[str]:
    """The text without a byte-order mark, and with every line ending as a newline."""
    with readable(path), open_bytes(path) as file:
        wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        decoder = codecs.getincrementaldecoder("utf-16" if wide else "utf-8")()
        newlines, line, first = io.IncrementalNewlineDecoder(None, translate=True), 1, True
        while True:
            data = file.read(2**18)
            try:
                text = newlines.decode(decoder.decode(data, not data), not data)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].count(b"\n")
                raise UsageError(
                    f"{path}, line {line}, is not UTF-8. Save the file as UTF-8."
                ) from error
            if "\0" in text:
                raise UsageError(f"{path} holds NUL characters, so it is not UTF-8 text.")
            yield text.removeprefix("\ufeff") if first else text
            line, first = line + text.count("\n"), False
            if not data:
                return


@dataclasses.dataclass(frozen=True, eq=False)
class TextSource:
    """Examples `{"text": str}`: consecutive passages which, joined, are the whole text."""

    points: Rows
    start: int
    stop: int

    def __len__(self) -> int:
        return -(-(self.stop - self.start) // _PASSAGE)

    def __getitem__(self, index: int) -> dict[str, str]:
        index = range(len(self))[index]
        return {"text": self._text(self._cut(index), self._cut(index + 1))}

    def _text(self, start: int, stop: int) -> str:
        return self.points[start:stop].tobytes().decode("utf-32-le")

    def _cut(self, index: int) -> int:
        """Just before whitespace that follows a word, where tokenizers cut anyway."""
        at = min(self.start + index * _PASSAGE, self.stop)
        found = (
            re.search(r"(?<=\w)\s", self._text(at, min(at + 1024, self.stop))) if index else None
        )
        return at + (found.start() if found else 0)

    @functools.cached_property
    def characters(self) -> frozenset[str]:
        return frozenset().union(*(self[i]["text"] for i in range(len(self))))


def read_text(files: Sequence[Path]) -> TextSource:
    blocks = (
        np.frombuffer(text.encode("utf-32-le"), "<u4") for path in files for text in _blocks(path)
    )
    points = collect(blocks, (), "<u4")
    return TextSource(points, 0, len(points))


@dataclasses.dataclass(frozen=True, eq=False)
class Windows:
    tokens: Rows
    length: int
    stride: int
    in_memory = True  # a window is one small read, which threads would only slow down

    def __len__(self) -> int:
        return max(-(-(len(self.tokens) - 1 - self.length) // self.stride), 0) + 1

    def __getitem__(self, index: Any) -> dict[str, np.ndarray]:
        starts = [range(len(self))[i] * self.stride for i in np.ravel(index)]
        rows = np.full((len(starts), self.length + 1), -1, np.int32)
        for row, start in zip(rows, starts, strict=True):
            found = self.tokens[start : start + self.length + 1]
            row[: len(found)] = found
        rows = rows.reshape(*np.shape(index), -1)
        return {"tokens": rows[..., :-1].clip(0), "targets": rows[..., 1:]}


def token_windows(
    source: Source, tokenizer: Tokenizer, length: int, stride: int | None = None
) -> Source:
    """Examples `{"tokens", "targets"}` for `zoo.losses.language_modeling`, from ones with `text`.

    A window starts every `stride` tokens; by default `length`, so that each token is a target
    once. The last one is filled up with targets of -1, which the loss skips.
    """
    check_count("length", length)
    check_count("stride", stride := length if stride is None else stride)
    if stride > length:
        raise UsageError(f"stride={stride} is more than length={length}, which would skip text.")
    texts = (source[i]["text"] for i in range(len(source)))
    tokens = collect(
        (np.array(tokenizer.encode(t, special_tokens=False)) for t in texts), (), np.int32
    )
    if len(tokens) < 2:
        raise UsageError(
            f"The text has {len(tokens)} token(s): too few to predict one from another."
        )
    return Windows(tokens, length, stride)
