"""Labelling texts, or pairs of them, with an encoder."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from zoo import data
from zoo._base import UsageError, first_few, plural, warn
from zoo._parallel import batched
from zoo._tasks.measures import Track, of_labels
from zoo._tasks.ranking import problem_type_of, ranked
from zoo._tasks.task import Given, Loaded, Table, Task
from zoo._tasks.texts_given import name_of
from zoo._train import Report

_BATCH = 32
_READING = "zoo_read_special_tokens"  # in the tokenizer_config.json of an export


class Labels(Task):
    """A classifier reads special tokens as it was trained to, in its run or in an export."""

    name, kinds, does = "labels", ("encoder",), "labels texts"

    @classmethod
    def is_chosen_by(cls, given: Given) -> bool:
        return given.texts is not None

    @classmethod
    def of_checkpoint(cls, name: str, model: Any, read_special_tokens: bool) -> Self:
        task = super().of_checkpoint(name, model, read_special_tokens)
        if task.tokenizer.settings.get(_READING) is True and not read_special_tokens:
            task = super().of_checkpoint(name, model, True)
        return cls(task.given._replace(classes=getattr(model.config, "labels", None)))

    @classmethod
    def reads_special_tokens(cls, record: Mapping[str, Any]) -> bool:
        return record["texts"] is not None and record["read_special_tokens"]

    def summary(self) -> str | None:
        texts, classes = self.given.texts, self.given.classes
        if texts is None or not classes or texts.task == "regression":
            return None
        return f"{plural(len(classes), 'label')}: {first_few(map(repr, classes), 10)}"

    def predict(
        self,
        loaded: Loaded,
        inputs: Sequence[str],
        top_k: int | None = None,
        text_column: str | None = None,
        pair_column: str | None = None,
    ) -> Table:
        model, problem = self._classifier(loaded), problem_type_of(loaded.model)
        texts = dataclasses.replace(self._format(model, text_column, pair_column), label=None)
        tables = [rows_or_text(each, texts.columns, i) for i, each in enumerate(inputs, 1)]
        source = data.labelled_texts(itertools.chain(*tables), self.tokenizer, texts)
        if source.cut:
            cut = plural(source.cut, "row")
            warn(f"Only the first {texts.length} tokens of {cut} are read.", stacklevel=2)
        count = model.config.num_classes
        gives_numbers = problem == "regression" or (problem is None and count == 1)
        several = problem == "multi_label_classification"

        def all_logits() -> Iterator[Any]:
            for batch in data.batches(source, _BATCH, shuffle=False):
                yield from loaded.run(_logits, batch)

        def endings(logits: Any) -> list[Sequence[Any]]:
            if gives_numbers:
                return [logits.tolist()]
            labels = ranked(logits, self.given.classes, several)
            if several and top_k is None:
                return [pair for pair in labels if pair[1] > 0.5] or [("", "")]
            return list(labels[: top_k or 1])

        def lines() -> Iterator[list[Any]]:
            for row, logits in zip(itertools.chain(*tables), all_logits(), strict=True):
                shown = [text for text in texts.texts_in(row) if text is not None]
                yield from ([name_of(row), *shown, *ending] for ending in endings(logits))

        results = ["label", "probability"]
        if gives_numbers:
            results = ["value"] if count == 1 else [f"value_{i}" for i in range(count)]
        return ["id", "text", *([] if texts.pair is None else ["pair"]), *results], lines()

    def evaluate(  # type: ignore[override]
        self,
        loaded: Loaded,
        name: str,
        track: Track,
        batch_size: int,
        text_column: str | None = None,
        pair_column: str | None = None,
        label_column: str | None = None,
    ) -> Report:
        model, problem = self._classifier(loaded), problem_type_of(loaded.model)
        texts, count = self._format(model, text_column, pair_column), model.config.num_classes
        task: Any = "multi-label" if problem == "multi_label_classification" else "single-label"
        if problem == "regression" or (problem is None and count == 1):
            task = "regression"
        texts = dataclasses.replace(texts, label=label_column or texts.label, task=task)
        rows = data.rows(name, texts.columns)
        numbers = [str(i) for i in range(max(count, 2) if task == "single-label" else count)]
        classes = self.given.classes if len(self.given.classes or ()) == len(numbers) else numbers
        source = data.labelled_texts(rows, self.tokenizer, texts, _as_spelled(classes, rows, texts))
        batches = track(data.batches(source, batch_size, shuffle=False))
        logits = np.concatenate([loaded.run(_logits, batch) for batch in batches])
        return of_labels(logits, np.asarray(source.labels), classes)

    def _classifier(self, loaded: Loaded) -> Any:
        config = getattr(loaded.model, "config", None)
        if (
            getattr(loaded.model, "head", None) is None
            or getattr(config, "classify", "") != "sequence"
        ):
            raise UsageError(
                f"{loaded.name} has no head that labels a whole text. "
                "Train one: zoo train classify."
            )
        return loaded.model

    def tokenizer_settings(self, model: Any) -> dict[str, Any]:
        settings = super().tokenizer_settings(model)
        if self.given.texts is not None:
            settings["model_max_length"] = self.given.texts.length
            settings[_READING] = self.tokenizer.read_special_tokens
        return settings

    def _format(self, model: Any, text: str | None, pair: str | None) -> data.TextFormat:
        """The run's, or else one that cuts where the checkpoint's tokenizer would."""
        length = min(
            self.tokenizer.settings.get("model_max_length") or 2**31, model.config.max_length
        )
        texts = self.given.texts or data.TextFormat(length=int(length))
        return dataclasses.replace(texts, text=text or texts.text, pair=pair or texts.pair)


def _as_spelled(classes: Any, rows: data.RowSource, texts: data.TextFormat) -> Any:
    """A table may give the classes' numbers, where no class is itself named by a number."""
    column = str(texts.label)
    if column.lower() in rows[0].schema.classes or any(name.isdecimal() for name in classes):
        return classes
    is_numbered = all(re.fullmatch(r"[\d\s.,;|\[\]]*", str(row.get(column))) for row in rows)
    return [str(i) for i in range(len(classes))] if is_numbered else classes


def rows_or_text(given: str, columns: Sequence[str], number: int) -> Any:
    """What is neither a file nor named like a table is a text itself."""
    if data.is_table(given) or os.path.exists(given):
        return data.rows(given, columns)
    return [data.Row({columns[0].lower(): given}, f"text {number}")]


@eqx.filter_jit
def _logits(model: Any, state: None, batch: Mapping[str, jax.Array]) -> jax.Array:
    has_types = vars(model.config).get("num_token_types", 0) > 1
    types = batch["token_types"] if has_types else None
    return batched(model)(batch["tokens"], mask=batch["mask"], token_types=types)
