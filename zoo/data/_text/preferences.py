"""Prompts, each with a better and a worse answer."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from zoo._base import UsageError, check_count, plural, warn
from zoo.data._padded import Padded, padded
from zoo.data._tables.row import Row, as_rows, is_empty, missing_column
from zoo.data._tables.structure import column_name
from zoo.data._text.conversations import Reader
from zoo.data._text.messages import holds_messages, messages_in
from zoo.data._text.shapes import Columns
from zoo.data._text.spellings import point_out
from zoo.data._text.targets import Tokenized
from zoo.data._text.tokenizer import Tokenizer


class Preferences(Padded):
    """What `preferences` gives. Its sequences are each answer's tokens and targets in turn."""

    def __getitem__(self, index: Any) -> dict[str, np.ndarray]:
        starts = [range(len(self))[i] * 4 for i in np.ravel(index)]
        sequences = [self.sequences[at + i] for at in starts for i in range(4)]
        found = padded(sequences, self.length, finely=True)
        found = found.reshape(*np.shape(index), 2, 2, -1)
        tokens, targets = found[..., 0, :], found[..., 1, :]
        return {"tokens": tokens.clip(0), "mask": tokens >= 0, "targets": targets}


def preferences(
    rows: Iterable[Mapping[str, Any]],
    tokenizer: Tokenizer,
    length: int,
    *,
    prompt: str = "prompt",
    chosen: str = "chosen",
    rejected: str = "rejected",
    skip: Sequence[str] = (),
) -> Preferences:
    """Examples `{"tokens", "mask", "targets"}` of shape `(2, time)`, for `zoo.losses.preference`.

    Each answer is read with its prompt as `conversations` would read a completion.

    Args:
        rows: from `zoo.data.rows`, or any dictionaries.
        tokenizer: the model's.
        length: the most tokens of a prompt with an answer. Longer ones are cut, with a warning.
        prompt: the column with a text or with messages. The answers may instead begin with it.
        chosen: the column with the better answer, as a text or as messages.
        rejected: and that with the worse.
        skip: columns, and fields of messages, to leave unread.
    """
    check_count("length", length)
    reader, names = Reader(tokenizer, Columns(), skip, None), (prompt, chosen, rejected)
    cut, alike = list[str](), list[str]()

    def examples() -> Iterator[list[Any]]:
        for row in as_rows(rows):
            both = [_tokenized(reader, _with_one_answer(row, x, names)) for x in (chosen, rejected)]
            kept = [sequence[:, :length] for sequence in both]
            if np.array_equal(kept[0], kept[1]):
                alike.append(row.place.rstrip(","))
                continue
            if max(sequence.shape[1] for sequence in both) > length:
                cut.append(row.place.rstrip(","))
            yield [*kept[0], *kept[1]]

    pairs = Preferences.of(examples(), ("tokens", "targets") * 2, {}, length)
    if not len(pairs):
        raise UsageError(
            f"In no row do {chosen!r} and {rejected!r} differ within {length} tokens, with the "
            "prompt. Check those columns, or give a greater length."
        )
    for places, what in (
        (cut, f"had over {length} tokens, and lost the rest"),
        (alike, f"had answers alike in the first {length} tokens, and will be left out"),
    ):
        if places:
            warn(f"{plural(len(places), 'pair')} {what}. The first is {places[0]}.", stacklevel=2)
    if reader.spellings:
        point_out(*next(iter(reader.spellings.items())))
    return dataclasses.replace(pairs, cut=len(cut), added_tokens=tuple(sorted(reader.added)))


def _with_one_answer(row: Row, column: str, names: tuple[str, str, str]) -> Row:
    """As a row of a chat."""
    if column not in row:
        raise missing_column(
            row, repr(column), "Name yours with --chosen-column and --rejected-column."
        )
    if is_empty(answer := row[column]):
        raise UsageError(f"{row.place} has an empty {column}. Fill it in, or delete the row.")
    taken = {*map(column_name, names), "messages", "text"}  # the last two may repeat the chosen one
    cells = {name: cell for name, cell in row.items() if name not in taken}
    if has_prompt := not is_empty(row.get(names[0])):
        cells["prompt"] = row[names[0]]
    if holds_messages(answer, row):
        is_whole = messages_in(answer, column, row)[0]["role"] != "assistant"
        cells["messages" if is_whole else "completion"] = answer
    elif has_prompt or "instruction" in row:
        cells["completion"] = answer
    elif names[0] == "prompt" and names[0] not in row and _begin_alike(row, *names[1:]):
        cells["text"] = answer
    else:
        raise missing_column(
            row, f"{names[0]!r} that is filled in", "Name yours with --prompt-column."
        )
    return Row(cells, row.place, row.schema)


def _begin_alike(row: Row, *columns: str) -> bool:
    return len({tuple(str(row.get(column)).split()[:2]) for column in columns}) == 1


def _tokenized(reader: Reader, row: Row) -> Tokenized:
    """All that follows the prompt counts, as in trl: what a template writes after an answer too."""
    sequence = next(reader.sequences([row]), None)
    if sequence is None:
        raise UsageError(f"{row.place} marks an answer as not to be learned. Delete the row.")
    first = int(np.argmax(sequence[1] >= 0))
    sequence[1, first:-1] = sequence[0, first + 1 :]
    return sequence
