"""Turning tokens into text as they come."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from zoo.data import Tokenizer


class TextStream:
    """Writes the text of `tokens` and of those that are added, up to any of `stops`.

    It also ends before any of the texts `endings`, and holds back what may become one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        write: Callable[[str], Any],
        tokens: Sequence[int],
        stops: Collection[int | None],
        endings: Collection[str] = (),
    ):
        self._tokenizer, self._write, self._stops = tokenizer, write, stops
        self._step = tokenizer._decoding_step()
        self._tokens: list[int] = []
        self._text, self._written = "", 0
        for token in tokens:
            self._decode(int(token))
        self._endings, self._start = endings, len(self._text)
        self.has_ended = False

    @classmethod
    def under(
        cls,
        settings: Mapping[str, Any],
        tokenizer: Tokenizer,
        write: Callable[[str], Any],
        tokens: Sequence[int],
    ) -> Self:
        """One that ends where generation with these settings does."""
        ends, stop = settings["eos_token_id"], settings["stop_strings"] or ()
        texts = [stop] if isinstance(stop, str) else [x for x in stop if isinstance(x, str)]
        return cls(tokenizer, write, tokens, [] if ends is None else np.ravel(ends).tolist(), texts)

    @property
    def new_text(self) -> str:
        return self._text[self._start : self._written]

    def add(self, newest: np.ndarray) -> None:
        """A callback for `zoo.generate` on one prompt."""
        self.has_ended |= newest[0] in self._stops
        if not self.has_ended:
            self._decode(int(newest[0]))
        starts = ["\r", *(x[:i] for x in self._endings for i in range(1, len(x)))]  # \n may follow
        held = max((len(start) for start in starts if self._text.endswith(start)), default=0)
        self._write_up_to(len(self._text) - held)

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
        for ending in self._endings:  # which may have begun in the prompt
            if (at := self._text.find(ending, max(self._start - len(ending) + 1, 0))) >= 0:
                end, self.has_ended = min(end, max(at, self._start)), True
        if end > self._written:
            self._write(self._text[self._written : end])
            self._written = end
