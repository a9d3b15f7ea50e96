"""Words with their places in a text, and their tokens."""

import functools
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from zoo.data._text.tokenizer import Tokenizer

_CHINESE = "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002ceaf\U0002f800-\U0002fa1f]"


class Word(NamedTuple):
    start: int
    end: int
    tokens: list[int]


class Words:
    """What a tagger gives one tag: as BERT cuts a text, or else what spaces separate."""

    def __init__(self, tokenizer: Tokenizer):
        cutting = json.dumps(json.loads(tokenizer.definition).get("pre_tokenizer"))
        self._cuts_at_signs = "BertPreTokenizer" in cutting
        self._cuts_chinese = tokenizer.settings.get("tokenize_chinese_chars", True)
        self._encode = functools.lru_cache(2**16)(
            functools.partial(tokenizer.encode, special_tokens=False)
        )
        frame, before = tokenizer.encode(""), int(tokenizer._start_id is not None)
        self.before, self.after = frame[:before], frame[before:]  # the tokens around a text

    def in_text(self, text: str, is_first: bool = True) -> Iterator[Word]:
        """Those that have any tokens."""
        for found in re.finditer(r"\S+", text):
            for start, end in self._pieces(text, *found.span()):
                if tokens := self._encode(("" if is_first else " ") + text[start:end]):
                    yield Word(start, end, tokens)
                    is_first = False

    def _pieces(self, text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
        for at in range(start, end) if self._cuts_at_signs else ():
            if self._stands_alone(text[at]):
                yield from ((start, at), (at, at + 1))
                start = at + 1
        yield start, end

    def _stands_alone(self, character: str) -> bool:
        if character.isascii():
            return character.isprintable() and not character.isalnum()
        is_chinese = self._cuts_chinese and re.match(_CHINESE, character)
        return bool(is_chinese) or unicodedata.category(character).startswith("P")
