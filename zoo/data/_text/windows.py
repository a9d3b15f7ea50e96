"""Windows of a text's tokens."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from zoo._base import UsageError, check_count, plural
from zoo.data._former import is_former
from zoo.data._source import AbstractSource, Source, blocks_of, checksum
from zoo.data._spool import collect
from zoo.data._text.passages import TextSource
from zoo.data._text.spellings import point_out
from zoo.data._text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True, eq=False)
class Windows(AbstractSource):
    tokens: np.ndarray
    length: int
    stride: int
    added_tokens: tuple[int, ...] = ()  # the special and other added ones that occur
    start: int | None = None  # the token with which every window begins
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
            if self.start is not None and row[1] == self.start:  # a document begins there anyway
                row[:] = np.concatenate([row[1:], [-1]])
            elif self.start is not None:
                row[0] = self.start  # in the place of a token that is no target here
        rows = rows.reshape(*np.shape(index), -1)
        return {"tokens": rows[..., :-1].clip(0), "targets": rows[..., 1:]}


def token_windows(
    source: Source, tokenizer: Tokenizer, length: int, stride: int | None = None
) -> Windows:
    """Examples `{"tokens", "targets"}` for `zoo.losses.language_modeling`, from ones with `text`.

    Each begins with the start token, if the tokenizer gives a prompt one, and the end token stands
    between documents. The last window is filled up with targets of -1, which the loss skips.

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
    is_ours = isinstance(tokenizer, Tokenizer)
    start, end = None, None
    if is_ours and not is_former():
        start, end = tokenizer._start_id, tokenizer._end_id

    def encoded(text: str) -> list[int]:
        ids = tokenizer.encode(text, special_tokens=False)
        if is_ours:
            spelled.add(tokenizer._spellings.first_in(text))
            added.update(tokenizer._added_ids.intersection(ids))
        return ids

    def parts() -> Iterator[list[int]]:
        yield [] if start is None else [start]
        for index in range(len(source)):
            text, another_follows = source[index]["text"], False
            if isinstance(source, TextSource):
                bare, another_follows = source._passage(index)
                text = text if end is None else bare
            yield encoded(text)
            if another_follows:
                yield [token for token in dict.fromkeys([end, start]) if token is not None]

    tokens = collect(map(np.array, parts()), (), np.int32)
    if found := sorted(filter(None, spelled)):
        point_out(found[0], "The text")
    if len(tokens) < 2:
        raise UsageError(
            f"The text has {len(tokens)} token(s): too few to predict one from another."
        )
    return Windows(tokens, length, stride, tuple(sorted(added)), start)
