"""Continuing a text, and answering one."""

from collections.abc import Callable
from typing import Any

import jax

from zoo._generation import TextStream, generate
from zoo._tasks.conversation import Conversation
from zoo._tasks.task import Given, Loaded, Task
from zoo.data import point_out


class TextToText(Task):
    name, kinds, does = "text-to-text", ("seq2seq",), "answers a text"
    repeats_the_prompt = False

    def generate(  # type: ignore[override]
        self, loaded: Loaded, prompt: str, write: Callable[[str], Any], seed: int, **options: Any
    ) -> None:
        """Writes the text as it comes. `options` are those of `zoo.generate`."""
        tokenizer, config = self.tokenizer, getattr(loaded.model, "config", None)
        eos, bos = getattr(config, "eos_id", None), getattr(config, "bos_id", None)
        ids = tokenizer.encode(prompt)
        if spelled := tokenizer._spellings.first_in(prompt):
            point_out(spelled, "The prompt")
        if not ids and bos is not None:
            ids = [bos]
        shown = ids if self.repeats_the_prompt else []
        stream = TextStream(tokenizer, write, shown, eos if isinstance(eos, tuple) else (eos,))
        key = jax.random.key(seed)
        generate(loaded.model, [ids], eos_id=eos, key=key, callback=stream.add, **options)
        stream.close()


class Text(TextToText):
    name, kinds, does = "text", ("decoder",), "continues a text"  # type: ignore[assignment]
    repeats_the_prompt = True

    @classmethod
    def is_chosen_by(cls, given: Given) -> bool:
        return given.tokenizer is not None

    def conversation(self, loaded: Loaded, **options: Any) -> Conversation:
        return Conversation(loaded.model, self.tokenizer, **options)
