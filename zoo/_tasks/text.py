"""Continuing a text, and answering one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zoo import data, losses
from zoo._generation import TextStream, generate, settings_of
from zoo._sharding import to_host
from zoo._tasks.conversation import Conversation
from zoo._tasks.language import evaluate_language
from zoo._tasks.measures import Track, loss_of, of_tokens
from zoo._tasks.task import Given, Loaded, Task
from zoo._train import Report

_USUAL_LIMIT = 512  # tokens, for a model that has none


class TextToText(Task):
    """The `options` of generation are those of `zoo.generate`, by transformers' names."""

    name, kinds, does = "text-to-text", ("seq2seq",), "answers a text"
    repeats_the_prompt = False

    def generate(
        self, loaded: Loaded, prompt: str, write: Callable[[str], Any], **options: Any
    ) -> None:
        """Writes the text as it comes."""
        model, ids = self.for_export(loaded.model), self._encoded(loaded, prompt)
        stream = self._stream(model, write, ids, options)
        generate(model, [ids], tokenizer=self.tokenizer, callback=stream.add, **options)
        stream.close()

    def complete(self, loaded: Loaded, prompts: Sequence[str], **options: Any) -> list[str]:
        model, texts = self.for_export(loaded.model), []
        encoded = [self._encoded(loaded, prompt) for prompt in prompts]
        found = to_host(generate(model, encoded, tokenizer=self.tokenizer, **options))
        for ids, new in zip(encoded, found, strict=True):
            stream = self._stream(model, lambda _: None, ids, options)
            for token in new:
                stream.add(np.array([token]))
            stream.close()
            texts.append(stream.new_text)
        return texts

    def _encoded(self, loaded: Loaded, prompt: str) -> list[int]:
        ids, config = self.tokenizer.encode(prompt), getattr(loaded.model, "config", None)
        if spelled := self.tokenizer._spellings.first_in(prompt):
            data.point_out(spelled, "The prompt")
        bos = getattr(config, "bos_id", None)
        return ids if ids or bos is None else [bos]

    def _stream(
        self, model: Any, write: Any, ids: list[int], options: dict[str, Any]
    ) -> TextStream:
        settings = settings_of(model, {name: x for name, x in options.items() if name != "key"})
        shown = ids if self.repeats_the_prompt else []
        return TextStream.under(settings, self.tokenizer, write, shown)

    def evaluate(  # type: ignore[override]
        self,
        loaded: Loaded,
        name: str,
        track: Track,
        batch_size: int,
        length: int | None = None,
        prompt_column: str = "prompt",
        completion_column: str = "completion",
        skip: Sequence[str] = (),
    ) -> Report:
        length = length or loaded.model.config.max_length or _USUAL_LIMIT
        rows = data.rows(name, [prompt_column, completion_column])
        columns = {"prompt": prompt_column, "completion": completion_column}
        pairs = data.text_pairs(rows, self.tokenizer, length, skip=skip, **columns)
        batches = track(data.batches(pairs, batch_size, shuffle=False))
        found = [loaded.run(loss_of, batch, losses.sequence_to_sequence)[:2] for batch in batches]
        means, counts = np.array(found, np.float64).T
        return of_tokens(float(means @ counts), int(counts.sum())) | {"cut": pairs.cut}


class Text(TextToText):
    name, kinds, does = "text", ("decoder",), "continues a text"  # type: ignore[assignment]
    repeats_the_prompt = True

    @classmethod
    def is_chosen_by(cls, given: Given) -> bool:
        return given.tokenizer is not None

    def conversation(self, loaded: Loaded, **options: Any) -> Conversation:
        return Conversation(loaded.model, self.tokenizer, **options)

    def evaluate(  # type: ignore[override]
        self,
        loaded: Loaded,
        name: str,
        track: Track,
        batch_size: int,
        length: int | None = None,
        messages_column: str | None = None,
        prompt_column: str | None = None,
        completion_column: str | None = None,
        skip: Sequence[str] = (),
    ) -> Report:
        named = {
            "messages": messages_column,
            "prompt": prompt_column,
            "completion": completion_column,
        }
        columns = {name: x for name, x in (named | {"skip": skip}).items() if x}
        return evaluate_language(loaded, self.tokenizer, name, track, batch_size, length, **columns)
