"""One vector for each text, for search."""

import collections
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import equinox as eqx
import jax
import numpy as np

from zoo import data
from zoo._base import UsageError, plural, warn
from zoo._tasks.measures import Track
from zoo._tasks.task import Given, Loaded, Task
from zoo._tasks.texts_given import texts_given
from zoo._train import Report

_QUERIES = 256  # that are ranked at a time


class Embeddings(Task):
    name, kinds, does = "embeddings", ("encoder", "decoder"), "gives vectors"

    @classmethod
    def is_chosen_by(cls, given: Given) -> bool:
        return given.embeddings is not None

    @classmethod
    def suits(cls, model: Any) -> bool:
        return getattr(model, "head", True) is None

    @classmethod
    def of_checkpoint(cls, name: str, model: Any, read_special_tokens: bool) -> Self:
        given = Task.of_checkpoint(name, model, read_special_tokens).given
        limit = vars(model.config).get("max_length")
        return cls(given._replace(embeddings=data.EmbeddingFormat.from_pretrained(name, limit)))

    @property
    def format(self) -> data.EmbeddingFormat:
        return self.given.embeddings or data.EmbeddingFormat()

    def score(self, report: Report) -> float:
        return -report["eval_loss"]

    def predict(self, loaded: Loaded, inputs: Sequence[str], **options: Any) -> NoReturn:
        raise UsageError(
            f"{loaded.name} has no head that labels a whole text. Train one: zoo train classify. "
            "For its vectors: zoo embed."
        )

    def embed(
        self,
        loaded: Loaded,
        inputs: Sequence[str],
        column: str,
        prompt: str,
        track: Track,
        batch_size: int,
    ) -> np.ndarray:
        """A row for each text of these files, in order."""
        texts = [text for _, text in texts_given(inputs, column, by_lines=True)]
        tokens = [np.array(self.format.encode(self.tokenizer, text, prompt)[0]) for text in texts]
        if full := sum(len(each) >= self.format.length for each in tokens):
            limit = self.format.length
            warn(
                f"At most the first {limit} tokens of {plural(full, 'text')} are read.",
                stacklevel=2,
            )
        unpooled = self.format.encode(self.tokenizer, "", prompt)[1]
        return self._vectors(loaded, tokens, unpooled, track, batch_size)

    def _vectors(
        self, loaded: Loaded, texts: Sequence[np.ndarray], unpooled: int, track: Track, size: int
    ) -> np.ndarray:
        batches = list(data.packed_in_batches(texts, unpooled, self.format.length, size))
        order, found = [], []
        for numbers, batch in track(batches):
            order += numbers
            found.append(loaded.run(_vectors_of, batch, self.format)[: len(numbers)])
        return np.concatenate(found)[np.argsort(order)]

    def evaluate(  # type: ignore[override]
        self,
        loaded: Loaded,
        name: str,
        track: Track,
        batch_size: int,
        text_column: str | None = None,
        pair_column: str | None = None,
    ) -> Report:
        """Each query searches the table's distinct documents, but for its other right ones."""
        columns = {x: loaded.flags.get(f"{x}_column", x) for x in ("query", "document", "negative")}
        columns |= {
            x: given for x, given in (("query", text_column), ("document", pair_column)) if given
        }
        rows = data.rows(name, list(columns.values()))
        pairs = data.query_pairs(rows, self.tokenizer, self.format, **columns)
        starts, numbers = pairs.firsts[:-1], dict[bytes, int]()
        for i in np.setdiff1d(np.arange(len(pairs.texts)), starts):
            numbers.setdefault(pairs.texts[i].tobytes(), len(numbers))
        right = np.array([numbers[pairs.texts[i + 1].tobytes()] for i in starts])
        texts = [pairs.texts[i] for i in starts], [np.frombuffer(x, np.int32) for x in numbers]
        all_right = collections.defaultdict(set)
        for query, number in zip(texts[0], right, strict=True):
            all_right[query.tobytes()].add(number)
        queries, documents = (
            _of_length_one(self._vectors(loaded, own, unpooled, track, batch_size))
            for own, unpooled in zip(texts, pairs.unpooled, strict=True)
        )
        ranks, total = [], 0.0
        for start in range(0, len(queries), _QUERIES):
            scores = (
                loaded.flags.get("scale", 20.0) * queries[start : start + _QUERIES] @ documents.T
            )
            for at, row in enumerate(scores, start):
                row[list(all_right[texts[0][at].tobytes()] - {right[at]})] = -np.inf
            own = np.take_along_axis(scores, right[start : start + _QUERIES, None], 1)
            ranks += (scores >= own).sum(1).tolist()
            total += float(np.logaddexp.reduce(scores - own, 1).sum())
        return {
            "loss": total / len(ranks),
            "recall": float(np.mean(np.equal(ranks, 1))),
            "recall_at_10": float(np.mean(np.less_equal(ranks, 10))),
            "queries": len(ranks),
            "documents": len(documents),
        }

    def export_files(self, model: Any) -> dict[str, str]:
        return super().export_files(model) | self.format._files(model.config.hidden_size)


def _of_length_one(vectors: np.ndarray) -> np.ndarray:
    if not np.isfinite(vectors).all():
        raise UsageError("The vectors are not finite. Is the tokenizer the model's own?")
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


@eqx.filter_jit
def _vectors_of(
    model: Any, state: None, texts: data.PackedTexts, embeddings: data.EmbeddingFormat
) -> jax.Array:
    return embeddings.vectors(model, texts)
