"""Queries, each with the document that answers it."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from zoo._base import UsageError, plural, power_of_two
from zoo.data._held_out import first_copies
from zoo.data._source import AbstractSource, blocks_of, checksum
from zoo.data._spool import Ragged
from zoo.data._tables.row import Row, as_rows, is_empty, missing_column, whole_text
from zoo.data._tables.structure import column_name
from zoo.data._text.embedding_format import EmbeddingFormat
from zoo.data._text.packed import PackedTexts, rows_for
from zoo.data._text.tokenizer import Tokenizer

_OTHER_NAMES = {"query": ("anchor", "question"), "document": ("positive", "answer")}
_USUAL_WIDTH = 256  # Wider rows would save compilations, and cost attention.


@dataclasses.dataclass(frozen=True, eq=False)
class QueryPairs(AbstractSource):
    """What `query_pairs` gives."""

    texts: Ragged  # each row's query, and then its documents
    firsts: np.ndarray  # where each row's begin, and the last one's end
    unpooled: tuple[int, int]  # of a query's first tokens, and of a document's
    length: int
    in_memory = True
    pads_batches = True

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def __getitem__(self, index: Any) -> dict[str, Any]:
        examples = [range(*self.firsts[range(len(self))[i] :][:2]) for i in np.ravel(index)]
        each = self._most_texts
        texts = [self.texts[x[i]] if i < len(x) else () for x in examples for i in range(each)]
        unpooled = [self.unpooled[i > 0] for _ in examples for i in range(each)]
        lengths = [len(text) for text in texts]
        width = min(power_of_two(max(*lengths, _USUAL_WIDTH)), self._widest)
        rows = list(rows_for(lengths, lambda _: width))
        row_count = math.ceil(self._usual_tokens(len(examples)) / width)
        while row_count < len(rows):
            row_count = math.ceil(1.25 * row_count)
        packed = PackedTexts.of(texts, unpooled, rows, min(row_count, len(texts)))
        batch = {"texts": packed, "ids": first_copies(map(bytes, packed.tokens)).astype(np.int32)}
        return jax.tree.map(lambda x: x.reshape(*np.shape(index), each, *x.shape[1:]), batch)

    @functools.cached_property
    def _most_texts(self) -> int:
        return int(np.diff(self.firsts).max())

    @functools.cached_property
    def _widest(self) -> int:
        return min(16 * math.ceil(np.diff(self.texts.bounds).max(initial=1) / 16), self.length)

    @functools.cached_property
    def _mean_and_deviation(self) -> tuple[float, float]:
        """Of the number of tokens in an example."""
        sizes = np.diff(self.texts.bounds[self.firsts])
        return max(sizes.mean(), 1), sizes.std()

    def _usual_tokens(self, examples: int) -> float:
        """Room for nearly every batch of so many, so that nearly all have one shape."""
        mean, deviation = self._mean_and_deviation
        return examples * mean + 3 * deviation * math.sqrt(examples)

    def fingerprint(self) -> int:
        return checksum([self.firsts, self.texts.bounds, checksum(blocks_of(self.texts.values))])

    def __str__(self) -> str:
        full = int((np.diff(self.texts.bounds) >= self.length).sum())
        documents = plural(len(self.texts) - len(self), "document")
        limit = f"{plural(full, 'text')} at the limit of {self.length} tokens"
        return f"{plural(len(self), 'row')} with {documents}; {limit}"


def query_pairs(
    rows: Iterable[Mapping[str, Any]],
    tokenizer: Tokenizer,
    embeddings: EmbeddingFormat,
    *,
    query: str = "query",
    document: str = "document",
    negative: str = "negative",
) -> QueryPairs:
    """Examples with `texts` for `EmbeddingFormat.vectors`: a query, its document, any negatives.

    `texts.is_there` is False where a query has fewer negatives than another. The `ids` are the
    same for copies of a text in one batch.

    Args:
        rows: from `zoo.data.rows`, or any dictionaries.
        tokenizer: the model's.
        embeddings: gives the prompts, and the length at which texts are cut.
        query: the column with the query.
        document: the one with its answer.
        negative: any with a wrong answer, or a list of them. Its name may have a number after it.
    """
    prompts, firsts = [embeddings.prompt(kind) for kind in ("query", "document")], [0]

    def encoded() -> Iterator[np.ndarray]:
        for row in as_rows(rows):
            _check_is_a_match(row, (query, document, negative))
            texts = [
                _text_in(row, query, "query"),
                _text_in(row, document, "document"),
                *_negatives(row, negative),
            ]
            firsts.append(firsts[-1] + len(texts))
            for text, prompt in zip(
                texts, itertools.chain(prompts, itertools.repeat(prompts[1])), strict=False
            ):
                yield np.array(embeddings.encode(tokenizer, whole_text(text, row), prompt)[0])

    texts = Ragged.collect(encoded(), (), np.int32)
    of_queries, of_documents = (embeddings.encode(tokenizer, "", prompt)[1] for prompt in prompts)
    return QueryPairs(texts, np.array(firsts), (of_queries, of_documents), embeddings.length)


def _check_is_a_match(row: Row, used: Sequence[str]) -> None:
    for name in ("label", "score"):
        if name in map(column_name, used) or is_empty(row.get(name)):
            continue
        if str(row[name]).strip().lower() not in ("true", "1", "1.0"):
            raise UsageError(
                f"{row.place} has the {name} {row[name]!r:.40}, but each row's document counts as "
                f"right for its query. Keep the pairs that match, and delete the column {name!r}."
            )


def _text_in(row: Row, column: str, role: str) -> str:
    name = next((x for x in (column, *_OTHER_NAMES.get(column, ())) if x in row), None)
    if name is None:
        raise missing_column(row, repr(column), f"Name yours with --{role}-column.")
    if is_empty(row[name]) or isinstance(row[name], list | dict):
        raise UsageError(
            f"{row.place} must have one text under {name!r}. Fill it in, or delete the row."
        )
    return str(row[name])


def _negatives(row: Row, column: str) -> list[str]:
    names = [x for x in row if re.fullmatch(rf"{re.escape(column_name(column))}(s|_?\d+)?", x)]
    if not names and column != "negative":
        raise missing_column(row, repr(column), "Check --negative-column.")
    found = [
        x for name in names for x in (row[name] if isinstance(row[name], list) else [row[name]])
    ]
    if any(isinstance(x, list | dict) for x in found):
        raise UsageError(f"{row.place} must have texts under {column!r}.")
    return [str(x) for x in found if not is_empty(x)]
