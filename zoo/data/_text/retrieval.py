"""Queries, each with the document that answers it."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from zoo._base import UsageError, plural
from zoo.data._padded import padded
from zoo.data._source import AbstractSource, blocks_of, checksum
from zoo.data._spool import Ragged
from zoo.data._tables.row import Row, as_rows, is_empty, missing_column, whole_text
from zoo.data._tables.structure import column_name
from zoo.data._text.embedding_format import EmbeddingFormat
from zoo.data._text.tokenizer import Tokenizer

_OTHER_NAMES = {"query": ("anchor", "question"), "document": ("positive", "answer")}


def texts_for_pooling(
    sequences: Sequence[Any], unpooled: int, limit: int, finely: bool = False
) -> dict[str, np.ndarray]:
    tokens = padded(sequences, limit, finely)
    mask = tokens >= 0
    return {
        "tokens": tokens.clip(0),
        "mask": mask,
        "pooled": mask & (np.arange(mask.shape[1]) >= unpooled),
    }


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

    def __getitem__(self, index: Any) -> dict[str, dict[str, np.ndarray]]:
        rows = [range(*self.firsts[range(len(self))[i] :][:2]) for i in np.ravel(index)]
        each = max(map(len, rows)) - 1
        queries = [self.texts[row[0]] for row in rows]
        documents: list[Any] = [
            self.texts[row[i]] if i < len(row) else [] for row in rows for i in range(1, each + 1)
        ]
        return {
            name: {
                field: x.reshape(*np.shape(index), *shape, -1)
                for field, x in texts_for_pooling(texts, unpooled, self.length).items()
            }
            for name, texts, shape, unpooled in (
                ("query", queries, (), self.unpooled[0]),
                ("documents", documents, (each,), self.unpooled[1]),
            )
        }

    def fingerprint(self) -> int:
        return checksum([self.firsts, self.texts.bounds, checksum(blocks_of(self.texts.values))])

    def __str__(self) -> str:
        full = int((np.diff(self.texts.bounds) >= self.length).sum())
        documents = plural(len(self.texts) - len(self), "document")
        limit = f"{full:,} texts reach the limit of {self.length} tokens"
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
    """Examples of a `query` and its `documents`, each with `tokens`, `mask` and `pooled`.

    The first of a query's documents is the right one. A missing one has no unmasked token.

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
