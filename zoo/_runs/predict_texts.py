"""Labelling the texts of a table with a trained encoder."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax

from zoo import data
from zoo._errors import UsageError, plural, warn
from zoo._kernels.selector import tuned_kernels
from zoo._parallel.batched import batched
from zoo._runs.labels import problem_type_of, ranked
from zoo._runs.trained import Trained
from zoo._sharding.batch import shard_batch
from zoo._sharding.placement import to_host

_BATCH = 32


@eqx.filter_jit
def _logits(model: Any, batch: Mapping[str, jax.Array]) -> jax.Array:
    has_types = vars(model.config).get("num_token_types", 0) > 1
    types = batch["token_types"] if has_types else None
    return batched(model)(batch["tokens"], mask=batch["mask"], token_types=types)


def _format(trained: Trained, text: str | None, pair: str | None) -> data.TextFormat:
    """The run's, or else one that cuts where the checkpoint's tokenizer would."""
    length = min(
        trained.tokenizer.settings.get("model_max_length") or 2**31, trained.model.config.max_length
    )
    texts = trained.texts or data.TextFormat(length=int(length))
    return dataclasses.replace(texts, text=text or texts.text, pair=pair or texts.pair, label=None)


def predict_texts(
    trained: Trained, files: Sequence[str], top_k: int | None, text: str | None, pair: str | None
) -> tuple[list[str], Iterator[list[Any]]]:
    """A header, and the lines below it. Mistakes are raised before the first."""
    model, problem = trained.model, problem_type_of(trained.model)
    if model.head is None or model.config.classify != "sequence":
        raise UsageError(
            f"{trained.source} has no head that labels a whole text. Train one: zoo train classify."
        )
    texts, classes = _format(trained, text, pair), trained.classes
    tables = [data.rows(file, texts.columns) for file in files]
    source = data.labelled_texts(itertools.chain(*tables), trained.tokenizer, texts)
    if source.cut:
        warn(
            f"Only the first {texts.length} tokens of {plural(source.cut, 'row')} are read.",
            stacklevel=2,
        )
    gives_numbers = problem == "regression" or (problem is None and model.config.num_classes == 1)
    several = problem == "multi_label_classification"

    def all_logits() -> Iterator[Any]:
        for batch in data.batches(source, _BATCH, shuffle=False):
            with jax.set_mesh(trained.mesh), tuned_kernels():
                found = to_host(_logits(model, shard_batch(batch, trained.mesh)))
            yield from found

    def endings(logits: Any) -> list[Sequence[Any]]:
        if gives_numbers:
            return [logits.tolist()]
        labels = ranked(logits, classes, several)
        if several and top_k is None:
            return [pair for pair in labels if pair[1] > 0.5] or [("", "")]
        return list(labels[: top_k or 1])

    def lines() -> Iterator[list[Any]]:
        for row, logits in zip(itertools.chain(*tables), all_logits(), strict=True):
            name = row.place.rstrip(",") if row.get("id") in (None, "") else str(row["id"])
            shown = [text for text in texts.texts_in(row) if text is not None]
            yield from ([name, *shown, *ending] for ending in endings(logits))

    results = ["label", "probability"]
    if gives_numbers:
        count = model.config.num_classes
        results = ["value"] if count == 1 else [f"value_{i}" for i in range(count)]
    return ["id", "text", *([] if texts.pair is None else ["pair"]), *results], lines()
