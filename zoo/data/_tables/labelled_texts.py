"""Texts and pairs of texts for an encoder, with or without labels."""

import array
import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np

from zoo._base import UsageError, check_count, first_few, plural, power_of_two
from zoo.data._former import is_former
from zoo.data._source import AbstractSource, blocks_of, checksum
from zoo.data._spool import Ragged
from zoo.data._tables.label_cells import (
    cell_in,
    classes_among,
    declared_classes,
    index_of,
    indices_of,
    is_unlabelled,
    names_in,
)
from zoo.data._tables.numbers import decimal_marks, number_in
from zoo.data._tables.row import Row, as_rows, missing_column, whole_text
from zoo.data._tables.rows import RowSource
from zoo.data._text.spellings import point_out
from zoo.data._text.tokenizer import Tokenizer

Task = Literal["single-label", "multi-label", "regression"]
_SHORTEST = 32  # tokens in a padded batch
_SWITCHES = {"0", "1", "false", "true"}


@dataclasses.dataclass(frozen=True)
class TextFormat:
    """Which columns of a table an encoder reads, and how much of them.

    Args:
        text: the column with the texts.
        pair: the one with the second text of each pair, if any.
        label: the one with the labels. None if there are none.
        task: a row has one label, as a word or a number; any number of them, as a list or
            separated by , ; or |; or a number to predict.
        length: the most tokens of a row. Longer ones lose their end.
    """

    text: str = "text"
    pair: str | None = None
    label: str | None = "label"
    task: Task = "single-label"
    length: int = 256

    def __post_init__(self) -> None:
        check_count("length", self.length, 8)
        if self.task not in get_args(Task):
            raise UsageError(f"task is {self.task!r}. Choose from {', '.join(get_args(Task))}.")

    @property
    def columns(self) -> list[str]:
        """Their names, for `zoo.data.rows`."""
        return [name for name in (self.text, self.pair, self.label) if name is not None]

    def classes_in(self, rows: Iterable[Mapping[str, Any]]) -> tuple[str, ...]:
        """The names of a model's outputs: those that `rows` declare, or else all, sorted."""
        if self.label is None or self.task == "regression":
            return () if self.label is None else (self.label,)
        several = self.task == "multi-label"
        lengths: collections.Counter[int] = collections.Counter()
        uses: collections.Counter[str] = collections.Counter()
        is_declared = False

        def labelled(column: str) -> Iterator[tuple[Row, list[str]]]:
            nonlocal is_declared
            for row in as_rows(rows):
                self.texts_in(row)  # a mistake there is named first
                is_declared = declared_classes(row, column) is not None
                names = [] if is_unlabelled(row, column) else names_in(row, column, several)
                lengths[len(names)] += 1
                uses.update(names)
                yield row, names

        classes, count = classes_among(labelled(self.label), self.label), lengths.total()
        if len(lengths) == 1 and min(lengths) > 1 and {c.lower() for c in classes} <= _SWITCHES:
            raise UsageError(
                f"Every row has {min(lengths)} zeros and ones under {self.label!r}, which do not "
                'name the classes. List the labels that apply instead, as in ["billing", "urgent"] '
                "or [0, 2]."
            )
        are_unique = len(classes) > max(0.9 * uses.total(), 20) and not (several and is_former())
        if len(classes) < 2 or (are_unique and not is_declared):
            raise UsageError(
                f"The column {self.label!r} has {plural(len(classes), 'label')} in "
                f"{plural(count, 'row')}: {first_few(classes, 3)}. Name another with "
                "--label-column, or predict numbers with --task regression."
            )
        return classes

    def texts_in(self, row: Mapping[str, Any]) -> tuple[str, str | None]:
        """The text of `row`, and its second text or None."""
        [row] = as_rows([row])
        second = None if self.pair is None else _text(row, self.pair, "--pair-column")
        return _text(row, self.text, "--text-column"), second


def _text(row: Row, column: str, flag: str) -> str:
    if column not in row:
        raise missing_column(row, repr(column), f"Name the one with the texts with {flag}.")
    if row[column] is None or isinstance(row[column], list | dict) or not str(row[column]).strip():
        raise UsageError(
            f"{row.place} has no text under {column!r}. Fill it in, or delete the row."
        )
    return whole_text(str(row[column]), row)


@dataclasses.dataclass(frozen=True, eq=False)
class LabelledTexts(AbstractSource):
    """What `labelled_texts` gives.

    Attributes:
        tokens: each row's tokens, with their types.
        labels: one for each row, or None. `_labels` holds them more compactly.
        length: the most tokens that a row may have.
        cut: how many rows were longer than the format's `length`, and lost their end.
        unlabelled: how many were left out, since their file marks them as having no label.
    """

    tokens: Ragged
    _labels: "np.ndarray | _Sets | None"
    length: int
    cut: int
    unlabelled: int = 0
    in_memory = True
    pads_batches = True

    @functools.cached_property
    def labels(self) -> np.ndarray | None:
        return None if self._labels is None else self._labels[np.arange(len(self))]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: Any) -> dict[str, np.ndarray]:
        found = [self.tokens[i] for i in np.ravel(index)]
        # Each length costs a compilation, so there are few: the powers of two, and the limit.
        longest = max(_SHORTEST, *map(len, found))
        length = min(power_of_two(longest), self.length)
        padded = np.zeros((len(found), length, 2), np.int32)
        for row, tokens in zip(padded, found, strict=True):
            row[: len(tokens)] = tokens
        mask = np.arange(length) < np.array([len(tokens) for tokens in found])[:, None]
        fields = {"tokens": padded[..., 0], "token_types": padded[..., 1], "mask": mask}
        if self._labels is not None:
            fields["label"] = self._labels[np.ravel(index)]
        return fields if np.ndim(index) else {name: x[0] for name, x in fields.items()}

    def fingerprint(self) -> int:
        parts: Iterator[Any] = iter([checksum(blocks_of(self.tokens.values))])
        if (labels := self._labels) is not None:
            blocks = np.array_split(np.arange(len(self)), len(self) // 256 + 1)
            parts = itertools.chain(parts, (labels[block] for block in blocks))
        return checksum(parts)

    def __str__(self) -> str:
        said = f"{plural(len(self), 'text')}, {self.cut:,} cut to {self.length} tokens"
        return f"{said}; {self.unlabelled:,} more have no label" if self.unlabelled else said


@dataclasses.dataclass(frozen=True, eq=False)
class _Sets:
    """Several labels a row. As booleans, they would take the rows times the classes."""

    indices: Ragged
    classes: int

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        found = np.zeros((len(rows), self.classes), bool)
        for switches, row in zip(found, rows, strict=True):
            switches[self.indices[row]] = True
        return found


def labelled_texts(
    rows: Iterable[Mapping[str, Any]],
    tokenizer: Tokenizer,
    texts: TextFormat,
    classes: Sequence[str] = (),
) -> LabelledTexts:
    """Examples `{"tokens", "token_types", "mask", "label"}` for an encoder.

    `zoo.data.batches` pads each batch only to the next power of two. Where a Parquet file names
    its own classes, rows labelled -1 are left out.

    Args:
        rows: from `zoo.data.rows`, or any dictionaries.
        tokenizer: the encoder's.
        texts: which columns to read.
        classes: from `texts.classes_in`. A label is its class's index; with several labels, a row
            of booleans; for regression, the number itself.
    """
    indices, marks = indices_of(classes), set()
    if texts.task == "regression" and texts.label is not None:
        rows = rows if isinstance(rows, RowSource) else list(as_rows(rows))
        marks = decimal_marks(
            rows._whole_table() if isinstance(rows, RowSource) else as_rows(rows), texts.label
        )
    labels: Any = array.array("f" if texts.task == "regression" else "i")
    bounds, cut, unlabelled = array.array("q", [0]), 0, 0
    spellings: dict[str, str] = {}  # of special tokens, with where each first stands

    def encoded() -> Iterator[np.ndarray]:
        nonlocal cut, unlabelled
        for row in as_rows(rows):
            if texts.label is not None and is_unlabelled(row, texts.label):
                unlabelled += 1
                continue
            first, second = texts.texts_in(row)
            if spelled := tokenizer._spellings.first_in(f"{first} {second or ''}"):
                spellings.setdefault(spelled, row.place)
            tokens, types = tokenizer.encode_pair(first, second)
            if len(tokens) > texts.length:
                tokens, types = tokenizer.encode_pair(first, second, texts.length)
                cut += 1
            if texts.label is not None:
                labels.extend(_label(row, texts.label, texts.task, indices, marks))
                bounds.append(len(labels))
            yield np.array([tokens, types]).T

    tokens = Ragged.collect(encoded(), (2,), np.int32)
    if spellings:
        point_out(*next(iter(spellings.items())))
    if unlabelled and not len(tokens):
        raise UsageError(
            f"All {plural(unlabelled, 'row')} have -1 under {texts.label!r}, which means that the "
            "label is withheld, as in a test set. Take another split."
        )
    found: Any = None if texts.label is None else np.array(labels)
    if found is not None and texts.task == "multi-label":
        found = _Sets(Ragged(found, np.array(bounds)), len(classes))
    return LabelledTexts(tokens, found, texts.length, cut, unlabelled)


def _label(
    row: Row, column: str, task: Task, indices: Mapping[str, int], marks: set[str]
) -> list[Any]:
    cell_in(row, column)
    if task == "regression":
        return [number_in(row, column, marks)]
    return [index_of(name, indices, row) for name in names_in(row, column, task == "multi-label")]
