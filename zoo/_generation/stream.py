"""Turning tokens into text as they come."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from zoo.data import Tokenizer


class TextStream:
    """Writes the text of `tokens` and of those that are added, up to any of `stops`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        write: Callable[[str], Any],
        tokens: Sequence[int],
        stops: Collection[int | None],
    ):
        self._tokenizer, self._write, self._stops = tokenizer, write, stops
        self._step = tokenizer._decoding_step()
        self._tokens: list[int] = []
        self._text, self._written = "", 0
        for token in tokens:
            self._decode(int(token))

    def add(self, newest: np.ndarray) -> None:
        """A callback for `zoo.generate` on one prompt."""
        if newest[0] not in self._stops:
            self._decode(int(newest[0]))
        self._write_up_to(len(self._text.removesuffix("\r")))  # a newline may follow a return

    def close(self) -> None:
        """Writes what the library holds back, such as the first bytes of a character."""
        self._text = self._tokenizer.decode(self._tokens)
        self._write_up_to(len(self._text))

    def _decode(self, token: int) -> None:
        self._tokens.append(token)
        try:
            self._text += self._step(token) or ""
        except Exception:  # its own kind, when a stray byte changes text that it has given
            self._text = self._tokenizer.decode(self._tokens).rstrip("\ufffd")

    def _write_up_to(self, end: int) -> None:
        if end > self._written:
            self._write(self._text[self._written : end])
            self._written = end
