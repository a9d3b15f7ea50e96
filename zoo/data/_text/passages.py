"""Text files, and windows of their tokens."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zoo._base import UsageError, check_count, plural, text_blocks
from zoo.data._source import AbstractSource, Source, blocks_of, checksum
from zoo.data._spool import collect
from zoo.data._text.spellings import point_out
from zoo.data._text.tokenizer import Tokenizer

_PASSAGE = 2**16  # characters


def _code_points(path: Path) -> Iterator[np.ndarray]:
    for text in text_blocks(path):
        if "\0" in text:
            raise UsageError(f"{path} holds NUL characters, so it is not UTF-8 text.")
        yield np.frombuffer(text.encode("utf-32-le"), "<u4")


@dataclasses.dataclass(frozen=True, eq=False)
class TextSource(AbstractSource):
    """What `load` gives for text: passages `{"text": str}` which, joined, are the whole of it.

    Attributes:
        characters: the set of those that occur.
    """

    points: np.ndarray
    start: int
    stop: int

    def __len__(self) -> int:
        return -(-(self.stop - self.start) // _PASSAGE)

    def __getitem__(self, index: int) -> dict[str, str]:
        index = range(len(self))[index]
        return {"text": self._text(self._cut(index), self._cut(index + 1))}

    def fingerprint(self) -> int:
        return checksum([self.start, self.stop, checksum(blocks_of(self.points))])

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


def read_texts(files: Sequence[Path]) -> TextSource:
    points = collect((block for path in files for block in _code_points(path)), (), "<u4")
    return TextSource(points, 0, len(points))


@dataclasses.dataclass(frozen=True, eq=False)
class Windows(AbstractSource):
    tokens: np.ndarray
    length: int
    stride: int
    added_tokens: tuple[int, ...] = ()  # the special and other added ones that occur
    in_memory = True  # a window is one small read, which threads would only slow down

    def __len__(self) -> int:
        return max(-(-(len(self.tokens) - 1 - self.length) // self.stride), 0) + 1

    def fingerprint(self) -> int:
        return checksum([self.length, self.stride, checksum(blocks_of(self.tokens))])

    def __str__(self) -> str:
        return f"{plural(len(self.tokens), 'token')} in {plural(len(self), 'window')}"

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
) -> Windows:
    """Examples `{"tokens", "targets"}` for `zoo.losses.language_modeling`, from ones with `text`.

    The last one is filled up with targets of -1, which the loss skips.

    Args:
        source: of consecutive passages.
        tokenizer: turns them into tokens.
        length: the number of tokens in a window.
        stride: how far each starts after the last; by default `length`, so that each token is a
            target once.
    """
    check_count("length", length)
    check_count("stride", stride := length if stride is None else stride)
    if stride > length:
        raise UsageError(f"stride={stride} is more than length={length}, which would skip text.")
    spelled: set[str | None] = set()

    added: set[int] = set()

    def encoded(text: str) -> np.ndarray:
        ids = tokenizer.encode(text, special_tokens=False)
        if isinstance(tokenizer, Tokenizer):
            spelled.add(tokenizer._spellings.first_in(text))
            added.update(tokenizer._added_ids.intersection(ids))
        return np.array(ids)

    tokens = collect((encoded(source[i]["text"]) for i in range(len(source))), (), np.int32)
    if found := sorted(filter(None, spelled)):
        point_out(found[0], "The text")
    if len(tokens) < 2:
        raise UsageError(
            f"The text has {len(tokens)} token(s): too few to predict one from another."
        )
    return Windows(tokens, length, stride, tuple(sorted(added)))
