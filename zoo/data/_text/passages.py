"""Documents, as passages of a size that a tokenizer takes at once."""

import dataclasses
import functools
import re

import numpy as np
from jaxtyping import Int

from zoo._base import UsageError
from zoo.data._held_out import digest, first_copies
from zoo.data._source import AbstractSource, blocks_of, checksum

_PASSAGE = 2**16  # characters


@dataclasses.dataclass(frozen=True, eq=False)
class TextSource(AbstractSource):
    """What `load` gives for text: passages `{"text": str}` which, joined, are the whole of it.

    Each document begins on a new line.

    Attributes:
        characters: the set of those that occur.
        points: the code point of every character.
        spans: where each document starts and stops in `points`.
    """

    points: np.ndarray
    spans: Int[np.ndarray, "documents 2"]

    @property
    def _length(self) -> int:
        return int(np.diff(self.spans).sum())

    @functools.cached_property
    def _firsts(self) -> Int[np.ndarray, " documents+1"]:
        """The index of each document's first passage."""
        return np.cumsum(np.pad(-(-np.diff(self.spans).ravel() // _PASSAGE), (1, 0)))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> dict[str, str]:
        text, another_follows = self._passage(index)
        return {"text": text + "\n" if another_follows and not text.endswith("\n") else text}

    def _passage(self, index: int) -> tuple[str, bool]:
        """And whether another document begins after it."""
        index = range(len(self))[index]
        document = int(np.searchsorted(self._firsts, index, "right")) - 1
        (start, stop), within = self.spans[document], index - self._firsts[document]
        text = self._text(self._cut(start, stop, within), self._cut(start, stop, within + 1))
        return text, index + 1 == self._firsts[document + 1] < len(self)

    def fingerprint(self) -> int:
        return checksum([self.spans, checksum(blocks_of(self.points))])

    def _text(self, start: int, stop: int) -> str:
        return self.points[start:stop].tobytes().decode("utf-32-le")

    def _cut(self, start: int, stop: int, index: int) -> int:
        """Just before whitespace that follows a word, where tokenizers cut anyway."""
        at = min(start + index * _PASSAGE, stop)
        found = re.search(r"(?<=\w)\s", self._text(at, min(at + 1024, stop))) if index else None
        return at + (found.start() if found else 0)

    @functools.cached_property
    def characters(self) -> frozenset[str]:
        found: set[str] = set()
        for index in range(len(self)):
            found.update(self[index]["text"])
        return frozenset(found)

    def _cut_at(self, length: int) -> tuple["TextSource", "TextSource"]:
        """The first so many characters and the rest, but with each document beside its copies."""
        groups = first_copies(digest(self.points[start:stop].data) for start, stop in self.spans)
        order = np.argsort(groups, kind="stable")
        spans, groups = self.spans[order], groups[order]
        ends = np.cumsum(np.diff(spans))
        at = int(np.searchsorted(ends, length, "right"))  # the document in which the cut falls
        copies = np.flatnonzero(groups == groups[at])
        if len(copies) == 1:
            first, rest = spans[: at + 1].copy(), spans[at:].copy()
            first[-1, 1] = rest[0, 0] = spans[at, 1] - (ends[at] - length)
            first = first[first[:, 0] < first[:, 1]]
        else:
            first, rest = np.split(spans, [copies[0] or len(copies)])
        if not len(rest):
            raise UsageError("All the documents are copies of one. Keep one of them.")
        return TextSource(self.points, first), TextSource(self.points, rest)
