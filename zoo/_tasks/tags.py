"""Finding labelled spans in texts, with an encoder that tags each word."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from zoo import data, losses
from zoo._base import power_of_two
from zoo._parallel import batched
from zoo._tasks.measures import Track
from zoo._tasks.task import Given, Loaded, Table, Task
from zoo._tasks.texts_given import in_groups, name_of, texts_given
from zoo._train import Report, precision_and_recall

_BATCH, _TEXTS = 16, 256  # windows in a batch, and texts that are read at a time


class Tags(Task):
    name, kinds, does = "tags", ("encoder",), "tags words"

    @classmethod
    def is_chosen_by(cls, given: Given) -> bool:
        return isinstance(given.source, data.TaggedWords)

    @classmethod
    def suits(cls, model: Any) -> bool:
        return vars(model.config).get("classify") == "tokens" and model.head is not None

    def score(self, report: Report) -> float:
        return report.get("eval_f1", -report["eval_loss"])

    def predict(self, loaded: Loaded, inputs: Sequence[str], text_column: str = "text") -> Table:
        """A line for each span. `start` and `end` count the characters of its text."""
        texts, classes = texts_given(inputs, text_column, by_lines=False), self._classes(loaded)
        cutter = data.Words(self.tokenizer)

        def lines() -> Iterator[list[Any]]:
            for group in in_groups(texts, _TEXTS):
                words = [list(cutter.in_text(text)) for _, text in group]
                found = self._logits(loaded, cutter, words)
                for (row, text), own, logits in zip(group, words, found, strict=True):
                    for label, start, end, probability in _spans(own, logits, classes):
                        yield [name_of(row), label, start, end, text[start:end], probability]

        return ["id", "label", "start", "end", "text", "probability"], lines()

    def evaluate(  # type: ignore[override]
        self,
        loaded: Loaded,
        name: str,
        track: Track,
        batch_size: int,
        length: int | None = None,
        text_column: str | None = None,
        label_column: str | None = None,
        labels: str | None = None,
    ) -> Report:
        columns = {
            "tokens": text_column or loaded.flags.get("tokens_column", "tokens"),
            "tags": label_column or loaded.flags.get("tags_column", "tags"),
        }
        rows, classes = data.rows(name, list(columns.values()), conll=True), self._classes(loaded)
        length = min(length or 2**31, self._length(loaded))
        # Data sets and models often number the same tags differently.
        numbered = loaded.flags.get("labels", ())
        if labels is not None:
            numbered = [label.strip() for label in labels.split(",")]
        source = data.tagged_words(
            rows, self.tokenizer, classes, length, numbered=numbered, **columns
        )
        sums, matches = np.zeros(3), np.zeros(3)
        for batch in track(data.batches(source, batch_size, shuffle=False)):
            loss = loaded.run(_loss, batch, classes)
            sums += loss.weight * np.array([1, loss.value, loss.metrics["accuracy"]])
            matches += loss.matches
        means = {"loss": float(sums[1] / sums[0]), "accuracy": float(sums[2] / sums[0])}
        return means | precision_and_recall(*matches.tolist()) | {"spans": int(matches[2])}

    def _classes(self, loaded: Loaded) -> tuple[str, ...]:
        config = loaded.model.config
        return tuple(config.labels or (f"LABEL_{i}" for i in range(config.num_classes)))

    def _length(self, loaded: Loaded) -> int:
        limits = loaded.flags.get("length"), self.tokenizer.settings.get("model_max_length")
        return int(min(filter(None, (*limits, loaded.model.config.max_length))))

    def _logits(
        self, loaded: Loaded, cutter: data.Words, texts: list[list[data.Word]]
    ) -> list[np.ndarray]:
        """Of each text's tokens. Windows overlap, and a token is taken from the middle of one."""
        length = self._length(loaded)
        room = length - len(cutter.before) - len(cutter.after)
        tokens = [[token for word in words for token in word.tokens] for words in texts]
        windows = [
            (i, *window) for i, own in enumerate(tokens) for window in _windows(len(own), room)
        ]
        found = [np.zeros((len(own), len(self._classes(loaded))), np.float32) for own in tokens]
        for group in in_groups(sorted(windows, key=lambda window: len(window[1])), _BATCH):
            rows = [
                [*cutter.before, *tokens[i][read.start : read.stop], *cutter.after]
                for i, read, _ in group
            ]
            rows += rows[-1:] * (power_of_two(len(rows)) - len(rows))  # so few shapes compile
            ids = data.padded(rows, length)
            logits = loaded.run(_logits, {"tokens": ids.clip(0), "mask": ids >= 0})
            for (i, read, kept), row in zip(group, logits, strict=False):
                found[i][kept] = row[len(cutter.before) - read.start + np.array(kept)]
        return found


def _windows(count: int, room: int) -> Iterator[tuple[range, range]]:
    """The tokens that each reads, and those whose logits are kept."""
    margin, done = room // 4, 0
    while done < count:
        start = max(min(done - margin, count - room), 0)
        stop = min(start + room, count)
        kept = range(done, stop if stop == count else stop - margin)
        yield range(start, stop), kept
        done = kept.stop


def _spans(
    words: list[data.Word], logits: np.ndarray, classes: Sequence[str]
) -> Iterator[tuple[str, int, int, float]]:
    """A word has the tag of its first token, and a span the mean probability of its words'."""
    import scipy.special

    if not words:
        return
    firsts = [0, *itertools.accumulate(len(word.tokens) for word in words)][:-1]
    probabilities = scipy.special.softmax(logits[firsts], -1)
    tags = probabilities.argmax(-1)
    _, begins, ends = losses.span_edges(tags, classes, np)
    for first, last in zip(np.flatnonzero(begins), np.flatnonzero(ends), strict=True):
        _, label = losses.parts_of_tag(classes[tags[first]])
        probability = float(probabilities[first : last + 1].max(-1).mean())
        yield label, words[first].start, words[last].end, probability


@eqx.filter_jit
def _logits(model: Any, state: None, batch: Mapping[str, jax.Array]) -> jax.Array:
    return batched(model)(batch["tokens"], mask=batch["mask"])


@eqx.filter_jit
def _loss(model: Any, state: None, batch: Mapping[str, jax.Array], classes: Sequence[str]) -> Any:
    return losses.tagging(_logits(model, state, batch), batch["labels"], batch["words"], classes)
