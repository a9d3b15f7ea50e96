"""Sentences with a tag for each word."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from zoo._base import UsageError, first_few, plural
from zoo.data._padded import Padded
from zoo.data._tables.literals import value_in
from zoo.data._tables.row import Row, as_rows, missing_column, whole_text
from zoo.data._tables.structure import column_name
from zoo.data._text.tokenizer import Tokenizer
from zoo.data._text.words import Words

_OTHER_NAMES = {"tokens": ("words",), "tags": ("ner_tags", "labels")}
# By a word's place in its span: those of its first and its last piece, if it has several.
_PIECES = {
    "B-": ("B-", "I-"),
    "I-": ("I-", "I-"),
    "E-": ("I-", "E-"),
    "L-": ("I-", "L-"),
    "S-": ("B-", "E-"),
    "U-": ("B-", "L-"),
}


class TaggedWords(Padded):
    """What `tagged_words` gives."""

    def __str__(self) -> str:
        return f"{plural(len(self), 'example')} of at most {self.length} tokens"


def _listed(row: Row, column: str) -> tuple[str, list[Any]]:
    """The column's name in this row, and its list."""
    name = next((x for x in (column, *_OTHER_NAMES.get(column, ())) if x in row), None)
    if name is None:
        raise missing_column(
            row, repr(column), "Name yours with --tokens-column and --tags-column."
        )
    if not isinstance(cell := row[name], str):
        listed = cell
    elif not isinstance(listed := cell.lstrip().startswith("[") and value_in(cell, row), list):
        listed = None if _is_meant_as_a_list(cell) else cell.split()
    if not isinstance(listed, list) or any(isinstance(x, list | dict | None) for x in listed):
        raise UsageError(
            f"{row.place} must have a list under {name!r}, with an entry for each word."
        )
    return column_name(name), listed


def _is_meant_as_a_list(cell: str) -> bool:
    return cell.strip().startswith(('["', "['")) and cell.strip().endswith(('"]', "']"))


def _tags_in(row: Row, column: str, numbered: Sequence[str]) -> list[str]:
    """A number stands for a name that the file has, or else for one of `numbered`."""
    name, listed = _listed(row, column)
    names, tags = row.schema.classes.get(name, numbered), [str(tag).strip() for tag in listed]
    if not all(tag.isdecimal() and tag not in names for tag in tags):
        return tags
    if any(int(tag) >= len(names) for tag in tags):
        raise UsageError(
            f"{row.place} has numbers for tags, which do not say where a span begins. Name them "
            "all in order, as in --labels O,B-PER,I-PER."
        )
    return [names[int(tag)] for tag in tags]


def tags_in(
    rows: Iterable[Mapping[str, Any]], column: str = "tags", known: Sequence[str] = ()
) -> list[str]:
    """The classes for `tagged_words`: those `known`, if they cover the rows, or else the rows' own.

    Args:
        rows: from `zoo.data.rows`, or any dictionaries.
        column: the one with the tags.
        known: tags in order, for which the rows may have numbers.
    """
    found = {tag for row in as_rows(rows) for tag in _tags_in(row, column, known)}
    if found <= set(known):
        return list(known)
    found |= {piece for tag in found for piece in _of_pieces(tag, 3)}
    return sorted(found, key=lambda tag: (tag != "O", tag[2:], tag))


def _of_pieces(tag: str, count: int) -> list[str]:
    """The tags of a word's pieces, which give the same span as the word's own."""
    if count < 2 or tag[:2] not in _PIECES:
        return [tag] * count
    first, last = _PIECES[tag[:2]]
    return [place + tag[2:] for place in (first, *["I-"] * (count - 2), last)]


def tagged_words(
    rows: Iterable[Mapping[str, Any]],
    tokenizer: Tokenizer,
    classes: Sequence[str],
    length: int,
    *,
    tokens: str = "tokens",
    tags: str = "tags",
    numbered: Sequence[str] | None = None,
) -> TaggedWords:
    """Examples `{"tokens", "mask", "labels", "words"}` for `zoo.losses.tagging`.

    A word's first token has its tag. Where the tokenizer takes a word for several, as in "U.S.",
    the later ones continue its span, since each gets a tag in prediction.

    Args:
        rows: from `zoo.data.rows`, or any dictionaries.
        tokenizer: the model's.
        classes: the names of the tags, as from `tags_in`.
        length: the most tokens in an example. A longer sentence makes several.
        tokens: the column with a list of words.
        tags: the one with their tags.
        numbered: the tags for which the rows have numbers, in order; by default `classes`.
    """
    cutter, numbers = Words(tokenizer), {name: i for i, name in enumerate(classes)}
    numbered = classes if numbered is None else numbered
    room = length - len(cutter.before) - len(cutter.after)
    if room < 1:
        raise UsageError(f"A length of {length} leaves no room for a word. Give a greater one.")

    lengths = collections.Counter[int]()  # of the rows, in words

    def words_in(row: Row) -> Iterator[tuple[str, list[int], list[int]]]:
        """Each one's tag, tokens and labels."""
        words, own = _listed(row, tokens)[1], _tags_in(row, tags, numbered)
        if len(words) != len(own):
            raise UsageError(
                f"{row.place} has {plural(len(words), 'word')}, but {plural(len(own), 'tag')}."
            )
        lengths[len(words)] += 1
        for i, (word, tag) in enumerate(zip(words, own, strict=True)):
            if tag not in numbers:
                raise UsageError(
                    f"{row.place} has the tag {tag!r}, which is none of {first_few(classes, 12)}."
                )
            pieces = [x.tokens for x in cutter.in_text(whole_text(str(word), row), is_first=i == 0)]
            if not pieces and tag != "O" and tokenizer._unknown_id is not None:
                pieces = [[tokenizer._unknown_id]]  # or its span would not be counted
            firsts = [numbers.get(name, -1) for name in _of_pieces(tag, len(pieces))]
            if firsts and firsts[0] < 0:  # the classes lack it
                firsts = [numbers[tag], *[-1] * (len(pieces) - 1)]
            ids, labels = list[int](), list[int]()
            for piece, first in zip(pieces, firsts, strict=True):
                ids += piece
                labels += [first, *[-1] * (len(piece) - 1)]
            if ids:
                yield tag, ids[:room], labels[:room]

    def framed(words: list[tuple[str, list[int], list[int]]]) -> list[list[int]]:
        ids, labels, starts = list(cutter.before), [-1] * len(cutter.before), []
        for _, own_ids, own_labels in words:
            starts.append(len(ids))
            ids, labels = ids + own_ids, labels + own_labels
        ids += cutter.after
        return [ids, *(x + [-1] * (len(ids) - len(x)) for x in (labels, starts))]

    def examples() -> Iterator[list[list[int]]]:
        for row in as_rows(rows):
            waiting, size = list[tuple[str, list[int], list[int]]](), 0
            for word in words_in(row):
                while size + len(word[1]) > room:  # cut before a span, if there is a place
                    outside = [
                        i
                        for i, x in enumerate([*waiting, word])
                        if x[0][:2] not in ("I-", "E-", "L-")
                    ]
                    at = max(outside, default=0) or len(waiting)
                    yield framed(waiting[:at])
                    waiting = waiting[at:]
                    size = sum(len(x[1]) for x in waiting)
                waiting.append(word)
                size += len(word[1])
            if waiting:
                yield framed(waiting)

    found = TaggedWords.of(examples(), ("tokens", "labels", "words"), {"tokens": "mask"}, length)
    if not len(found):
        raise UsageError("These rows have no words.")
    if lengths.keys() == {1} and lengths[1] > 1:
        raise UsageError(
            "Each row has one word, so the model would see no sentence. Give a row for each "
            "sentence, or a file named .conll with an empty line between sentences."
        )
    return found
