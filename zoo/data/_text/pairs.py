"""Texts and what an encoder-decoder should answer to each."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from zoo._base import UsageError, check_count, plural, warn
from zoo.data._padded import Padded
from zoo.data._tables.row import as_rows
from zoo.data._text.shapes import Columns, conversation_in
from zoo.data._text.spellings import point_out
from zoo.data._text.tokenizer import Tokenizer


class TextPairs(Padded):
    """What `text_pairs` gives."""


def text_pairs(
    rows: Iterable[Mapping[str, Any]],
    tokenizer: Tokenizer,
    length: int,
    *,
    prompt: str = "prompt",
    completion: str = "completion",
    skip: Sequence[str] = (),
) -> TextPairs:
    """Examples `{"inputs", "mask", "targets"}` for `zoo.losses.sequence_to_sequence`.

    Args:
        rows: from `zoo.data.rows`, or any dictionaries, with two plain texts each.
        tokenizer: the model's.
        length: the most tokens of either text. Longer ones are cut, and counted in `cut`.
        prompt: the column with the encoder's text.
        completion: the one with the answer.
        skip: columns to leave unread.
    """
    check_count("length", length)
    columns, cut = Columns(prompt=prompt, completion=completion), 0
    spellings: dict[str, str] = {}  # of special tokens, with where each first stands
    unwritable: list[str] = []  # the places of completions

    def encoded() -> Iterator[list[list[int]]]:
        nonlocal cut
        for row in as_rows(rows):
            found = conversation_in(row, columns, skip)
            if not found.is_plain or len(found.messages) != 2:
                raise UsageError(
                    f"{row.place} is not one prompt and its completion, as plain texts, which is "
                    "all that an encoder-decoder takes. Put what it should read into the prompt."
                )
            texts = [message["content"] for message in found.messages]
            if spelled := tokenizer._spellings.first_in(" ".join(texts)):
                spellings.setdefault(spelled, row.place)
            if found.answers:
                cut += any(len(tokenizer.encode(text)) > length for text in texts)
                inputs, targets = (tokenizer.encode_pair(text, None, length)[0] for text in texts)
                if tokenizer._unknown_id in targets:
                    unwritable.append(row.place.rstrip(","))
                yield [inputs, targets]

    pairs = TextPairs.of(encoded(), ("inputs", "targets"), {"inputs": "mask"}, length)
    if spellings:
        point_out(*next(iter(spellings.items())))
    if unwritable:
        warn(
            f"In {plural(len(unwritable), 'completion')}, the model's token for the unknown stands "
            f"for characters that it cannot write. The first is {unwritable[0]}. Spell them "
            "otherwise, or take a model whose tokenizer has them.",
            stacklevel=2,
        )
    return dataclasses.replace(pairs, cut=cut)
