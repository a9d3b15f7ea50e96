"""Conversations, packed into examples of one length."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from zoo._base import UsageError, check_count, plural, warn
from zoo.data._source import AbstractSource, blocks_of, checksum
from zoo.data._spool import collect
from zoo.data._tables.rows import Row, as_rows
from zoo.data._text.answers import end_of_answer, tokens_and_answers
from zoo.data._text.messages import Columns, conversation_in
from zoo.data._text.spellings import point_out
from zoo.data._text.tokenizer import Tokenizer

_OPEN = 16  # examples that are being filled at one time
_FIELDS = ("tokens", "targets", "segment_ids")

Tokenized = Int[np.ndarray, "2 time"]  # tokens and targets


@dataclasses.dataclass(frozen=True, eq=False)
class Conversations(AbstractSource):
    """What `conversations` gives.

    Attributes:
        count: how many conversations were read.
        cut: how many of them were longer than an example, and lost their end.
        dropped: how many of those were left out, since no answer began before the cut.
        added_tokens: the special and other added tokens that occur, for `zoo.lora.apply`.
    """

    examples: np.ndarray
    count: int
    cut: int
    dropped: int
    added_tokens: tuple[int, ...] = ()
    in_memory = True  # an example is one small read

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Any) -> dict[str, np.ndarray]:
        found = self.examples[index if np.ndim(index) else range(len(self))[index]]
        return {name: found[..., i, :] for i, name in enumerate(_FIELDS)}

    def fingerprint(self) -> int:
        return checksum(blocks_of(self.examples))

    def __str__(self) -> str:
        packed = f"{plural(len(self), 'example')} of {self.examples.shape[-1]} tokens"
        return f"{plural(self.count, 'conversation')} in {packed}, {self.cut:,} cut for length"


def conversations(
    rows: Iterable[Mapping[str, Any]],
    tokenizer: Tokenizer,
    length: int,
    *,
    messages: str = "messages",
    prompt: str = "prompt",
    completion: str = "completion",
) -> Conversations:
    """Examples `{"tokens", "targets", "segment_ids"}` for `zoo.losses.language_modeling`.

    Only the assistant's tokens are targets, with the one that ends each answer. An example holds
    as many whole conversations as fit, each in a segment of its own.

    Args:
        rows: from `zoo.data.rows`, or any dictionaries.
        tokenizer: with a chat template.
        length: the tokens in an example. A longer conversation is cut, with a warning.
        messages: the column with a list of `{"role", "content"}`. An answer with `"weight": 0`
            is no target. A column `system` may hold what comes first.
        prompt: the column with the user's text. It is read in a row without messages, or in any
            row if you name another.
        completion: and the column with the answer.
    """
    check_count("length", length)
    if end_of_answer(tokenizer) is None:
        warn(
            "The chat template ends an answer with no special token, so the model will not learn "
            "when to stop.",
            stacklevel=2,
        )
    columns = Columns(messages, prompt, completion)
    counts: collections.Counter[str] = collections.Counter()
    first_place: dict[str, str] = {}
    spellings: dict[str, str] = {}  # of special tokens, with where each first stands

    added: set[int] = set()

    def note(kind: str, row: Row) -> None:
        counts[kind] += 1
        first_place.setdefault(kind, row.place.rstrip(","))

    def sequences() -> Iterator[Tokenized]:
        for row in as_rows(rows):
            note("read", row)
            sequence, spelled = _sequence(row, columns, tokenizer)
            if spelled is not None:
                spellings.setdefault(spelled, row.place)
            if (sequence[1, length:] >= 0).any():
                note("cut", row)
            if (sequence[1, :length] >= 0).any():
                added.update(tokenizer._added_ids.intersection(sequence[0].tolist()))
                yield sequence[:, :length]
            else:
                note("dropped", row)

    examples = collect(_packed(sequences(), length), (len(_FIELDS), length), np.int32)
    if not len(examples):
        raise UsageError(
            f"None of {plural(counts['read'], 'conversation')} has an answer within its first "
            f"{length} tokens. Give a greater length."
        )
    if counts["cut"]:
        warn(
            f"{counts['cut']:,} of {plural(counts['read'], 'conversation')} were cut to {length} "
            f"tokens, and {counts['dropped']:,} of those were left out, having no answer before "
            f"the cut. The first is {first_place['cut']}. A greater length keeps them whole.",
            stacklevel=2,
        )
    if spellings:
        point_out(*next(iter(spellings.items())))
    return Conversations(
        examples, counts["read"], counts["cut"], counts["dropped"], tuple(sorted(added))
    )


def _sequence(row: Row, columns: Columns, tokenizer: Tokenizer) -> tuple[Tokenized, str | None]:
    """And any special token that a message spells."""
    conversation = conversation_in(row, columns)
    try:
        tokens, is_answer = tokens_and_answers(tokenizer, conversation)
    except UsageError as error:
        raise UsageError(f"{row.place} cannot be used. {error}") from error
    targets = np.append(np.where(is_answer, tokens, -1)[1:], -1)
    contents = "\n".join(message["content"] for message in conversation.messages)
    return np.stack([tokens, targets]), tokenizer._spellings.first_in(contents)


def _packed(sequences: Iterable[Tokenized], length: int) -> Iterator[np.ndarray]:
    """Each sequence goes into the first example that has room for it."""

    def used(parts: list[Tokenized]) -> int:
        return sum(part.shape[1] for part in parts)

    filling: list[list[Tokenized]] = []
    for sequence in sequences:
        with_room = (parts for parts in filling if used([*parts, sequence]) <= length)
        if (parts := next(with_room, None)) is None:
            filling.append([sequence])
        else:
            parts.append(sequence)
        if len(filling) > _OPEN:
            yield _example(filling.pop(0), length)
    for parts in filling:
        yield _example(parts, length)


def _example(parts: list[Tokenized], length: int) -> np.ndarray:
    """Segments count from 1. Padding is segment 0, and has no targets."""
    example, start = np.zeros((len(_FIELDS), length), np.int32), 0
    example[1] = -1
    for segment, part in enumerate(parts, start=1):
        stop = start + part.shape[1]
        example[:2, start:stop], example[2, start:stop] = part, segment
        start = stop
    return example
