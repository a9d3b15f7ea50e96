"""Finding the assistant's tokens in what a chat template renders."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo._base import UsageError
from zoo.data._text.chat_template import MARK, Messages
from zoo.data._text.messages import Conversation
from zoo.data._text.tokenizer import Tokenizer


def tokens_and_answers(
    tokenizer: Tokenizer, conversation: Conversation
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens of the whole conversation, and which of them the assistant would generate."""
    text = tokenizer._render(conversation.messages, False)
    tokens, encode = tokenizer._encode_chat(text)
    is_answer = np.zeros(len(tokens), bool)
    for index in conversation.answers:
        # A token that spans the start, as a space before the first word does, is the assistant's.
        start, stop = (
            _common(encode(text[:at]), tokens)
            for at in _span(tokenizer, conversation.messages, index, text)
        )
        is_answer[start:stop] = True
    return np.array(tokens, np.int32), is_answer


def end_of_answer(tokenizer: Tokenizer) -> int | None:
    """The special token that the template puts after the assistant's text."""
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": ""}]
    ending = _ending(tokenizer, _around(tokenizer, messages, 1)[1])
    return tokenizer.special_tokens.get(ending.strip())


def _span(tokenizer: Tokenizer, messages: Messages, index: int, text: str) -> tuple[int, int]:
    """The characters of an answer in `text`, with its end token."""
    before, after = _around(tokenizer, messages, index)
    if not text.endswith(after):
        raise UsageError("The chat template writes what follows an answer differently each time.")
    start = _common(before, text)
    if index:
        # Some templates put more between the prompt and the content, such as an empty thought.
        prompt = tokenizer._render(messages[:index], True)
        if text.startswith(prompt) and prompt != tokenizer._render(messages[:index], False):
            start = len(prompt)
    return start, len(text) - len(after) + len(_ending(tokenizer, after))


def _around(tokenizer: Tokenizer, messages: Messages, index: int) -> tuple[str, str]:
    """The text before and after the content of one message."""
    marked = [*messages[:index], {**messages[index], "content": MARK}, *messages[index + 1 :]]
    parts = tokenizer._render(marked, False).split(MARK)
    if len(parts) != 2:
        raise UsageError("The chat template does not write each of the assistant's answers once.")
    return parts[0], parts[1]


def _ending(tokenizer: Tokenizer, after: str) -> str:
    """The special token that `after` begins with, and any space before that."""
    rest = after.lstrip()
    token = max(filter(rest.startswith, tokenizer.special_tokens), key=len, default=None)
    return "" if token is None else after[: len(after) - len(rest)] + token


def _common(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the start that both have."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
