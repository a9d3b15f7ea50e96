"""Conversations, packed into examples of one length."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from zoo._base import UsageError, check_count, plural, warn
from zoo.data._former import is_former
from zoo.data._source import AbstractSource, blocks_of, checksum
from zoo.data._spool import Ragged, collect
from zoo.data._tables.row import Row, as_rows
from zoo.data._tables.structure import column_name
from zoo.data._text.answers import Template
from zoo.data._text.former_shapes import former_conversation_in
from zoo.data._text.shapes import Columns, Conversation, conversation_in
from zoo.data._text.spellings import point_out
from zoo.data._text.targets import Tokenized, plainly_tokenized, tokenized
from zoo.data._text.tokenizer import Tokenizer

_SHORTEST = 256  # tokens in an example whose length is not given
_OPEN = 16  # examples that are being filled at one time
_FIELDS = ("tokens", "targets", "segment_ids")


@dataclasses.dataclass(frozen=True, eq=False)
class Conversations(AbstractSource):
    """What `conversations` gives.

    Attributes:
        examples: the packed conversations, with the targets and the segment of each token.
        count: how many conversations were read.
        cut: how many of them were longer than an example, and lost their end.
        dropped: how many of those were left out, since no answer began before the cut.
        added_tokens: the special and other added tokens that occur, for `zoo.lora.apply`.
        unlearned: how many were left out, since all their answers are marked not to be learned.
        length: the tokens in an example.
    """

    examples: np.ndarray
    count: int
    cut: int
    dropped: int
    added_tokens: tuple[int, ...] = ()
    unlearned: int = 0
    in_memory = True  # an example is one small read

    @property
    def length(self) -> int:
        return self.examples.shape[-1]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Any) -> dict[str, np.ndarray]:
        found = self.examples[index if np.ndim(index) else range(len(self))[index]]
        return {name: found[..., i, :] for i, name in enumerate(_FIELDS)}

    def fingerprint(self) -> int:
        return checksum(blocks_of(self.examples))

    def __str__(self) -> str:
        packed = f"{plural(len(self), 'example')} of {self.length} tokens"
        said = f"{plural(self.count, 'conversation')} in {packed}, {self.cut:,} cut for length"
        return f"{said}, {self.unlearned:,} marked not to be learned" if self.unlearned else said


def conversations(
    rows: Iterable[Mapping[str, Any]],
    tokenizer: Tokenizer,
    length: int | None = None,
    *,
    messages: str = "messages",
    prompt: str = "prompt",
    completion: str = "completion",
    skip: Sequence[str] = (),
) -> Conversations:
    """Examples `{"tokens", "targets", "segment_ids"}` for `zoo.losses.language_modeling`.

    Only the assistant's tokens are targets, with the one that ends each answer. An example holds
    as many whole conversations as fit, each in a segment of its own. docs/fine-tuning.md lists the
    shapes that a row may have.

    An answer is not learned if it, or its row, has a false `weight`, `loss`, `loss_mask`, `train`,
    `trainable` or `label`, or a true `masked`. If the template writes no token after an answer, the
    tokenizer's end token is learned there. A template may drop the thoughts of earlier answers.

    Args:
        rows: from `zoo.data.rows`, or any dictionaries.
        tokenizer: with a chat template, unless the rows are plain prompts and completions.
        length: the tokens in an example. A longer conversation is cut, with a warning. By default
            it is that of the longest, and at least 256.
        messages: the column with a list of `{"role", "content"}`.
        prompt: the column with the user's text. It is read in a row without messages, or in any
            row if you name another.
        completion: and the column with the answer.
        skip: columns, and fields of messages, to leave unread.
    """
    if length is not None:
        check_count("length", length)
    reader = Reader(tokenizer, Columns(messages, prompt, completion), skip, length)
    found = Ragged.collect((sequence.T for sequence in reader.sequences(rows)), (2,), np.int32)
    counts = reader.counts
    if not len(found):
        within = (
            f" within its first {length} tokens. Give a greater length" if counts["cut"] else ""
        )
        raise UsageError(
            f"None of {plural(counts['read'], 'conversation')} has an answer"
            f"{within or ' that is to be learned'}."
        )
    if counts["cut"]:
        warn(
            f"{counts['cut']:,} of {plural(counts['read'], 'conversation')} were cut to {length} "
            f"tokens, and {counts['dropped']:,} of those were left out, having no answer before "
            f"the cut. The first is {reader.first_cut}. A greater length keeps them whole.",
            stacklevel=2,
        )
    if reader.spellings:
        point_out(*next(iter(reader.spellings.items())))
    length = length or max(_SHORTEST, -(-int(np.diff(found.bounds).max()) // 128) * 128)
    packed = _packed((found[i].T for i in range(len(found))), length)
    return Conversations(
        collect(packed, (len(_FIELDS), length), np.int32),
        counts["read"],
        counts["cut"],
        counts["dropped"],
        tuple(sorted(reader.added)),
        counts["unlearned"],
    )


class Reader:
    """Turns rows into tokens, and keeps count."""

    def __init__(
        self, tokenizer: Tokenizer, columns: Columns, skip: Sequence[str], length: int | None
    ):
        self.tokenizer, self.columns, self.length = tokenizer, columns, length
        self.skip = set(map(column_name, [skip] if isinstance(skip, str) else skip))
        self.counts: collections.Counter[str] = collections.Counter()
        self.first_cut: str | None = None
        self.spellings: dict[str, str] = {}  # of special tokens, with where each first stands
        self.added: set[int] = set()

    @functools.cached_property
    def template(self) -> Template:
        return Template(self.tokenizer)

    def sequences(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[Tokenized]:
        for row in as_rows(rows):
            self.counts["read"] += 1
            if is_former():
                conversation = former_conversation_in(row, self.columns)
            else:
                conversation = conversation_in(row, self.columns, self.skip)
            if not conversation.answers:
                self.counts["unlearned"] += 1
                continue
            sequence = self._tokenized(conversation, row)
            kept = sequence[:, : self.length]
            if (sequence[1, kept.shape[1] :] >= 0).any():
                self.counts["cut"] += 1
                self.first_cut = self.first_cut or row.place.rstrip(",")
            if (kept[1] >= 0).any():
                self.added.update(self.tokenizer._added_ids.intersection(sequence.ravel().tolist()))
                yield kept
            else:
                self.counts["dropped"] += 1

    def _tokenized(self, conversation: Conversation, row: Row) -> Tokenized:
        contents = "\n".join(message["content"] for message in conversation.messages)
        if spelled := self.tokenizer._spellings.first_in(contents):
            self.spellings.setdefault(spelled, row.place)
        is_one_text = len(conversation.messages) == 1
        has_template = self.tokenizer.settings.get("chat_template")
        try:
            if conversation.is_plain and (is_one_text or not has_template):
                return plainly_tokenized(self.tokenizer, conversation)
            return tokenized(self.template, conversation)
        except UsageError as error:
            raise UsageError(f"{row.place} cannot be used. {error}") from error


def _packed(sequences: Iterable[Tokenized], length: int) -> Iterator[np.ndarray]:
    """Each sequence goes into the first example that has room for it."""
    filling: list[list[Tokenized]] = []
    room: list[int] = []
    for sequence in sequences:
        at = next((i for i, free in enumerate(room) if sequence.shape[1] <= free), len(room))
        if at == len(room):
            filling.append([])
            room.append(length)
        filling[at].append(sequence)
        room[at] -= sequence.shape[1]
        if len(filling) > _OPEN:
            del room[0]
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
