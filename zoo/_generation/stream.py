"""Turning tokens into text as they come."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from zoo.data import Tokenizer

_UNFINISHED = "\ufffd"  # stands for the first bytes of a character


class TextStream:
    """Writes the text of `tokens` and of those that are added, up to any of `stops`.

    A token's text depends on its neighbours, so all are decoded each time.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        write: Callable[[str], Any],
        tokens: Sequence[int],
        stops: Collection[int | None],
    ):
        self._tokenizer, self._write, self._stops = tokenizer, write, stops
        self._tokens, self._written = list(tokens), 0

    def add(self, newest: np.ndarray) -> None:
        """A callback for `zoo.generate` on one prompt."""
        if newest[0] not in self._stops:
            self._tokens.append(newest[0])
        # A decoder may yet take back a space, as before a full stop; a newline may follow a return.
        self._write_up_to(self._tokenizer.decode(self._tokens).rstrip(_UNFINISHED + " \r"))

    def close(self) -> None:
        self._write_up_to(self._tokenizer.decode(self._tokens))

    def _write_up_to(self, text: str) -> None:
        if len(text) > self._written:
            self._write(text[self._written :])
            self._written = len(text)
