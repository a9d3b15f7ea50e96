"""Talking with a language model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from zoo._base import UsageError, power_of_two
from zoo._generation import TextStream, generate, settings_of
from zoo.data import Tokenizer, end_of_answer

_SHORTEST = 64  # tokens in a padded prompt
_USUAL_COUNT = 256  # tokens in an answer


class Conversation:
    """Keeps the conversation. `settings` are those of `zoo.generate`, by transformers' names."""

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        system: str | None,
        key: PRNGKeyArray,
        **settings: Any,
    ):
        self.model, self.tokenizer, self.key = model, tokenizer, key
        ending = end_of_answer(self.tokenizer)  # and there must be a template
        config, own = getattr(self.model, "config", None), settings_of(model, settings)
        stops = [ending, *np.ravel(np.array(own["eos_token_id"], object))]
        self.settings = settings | {
            "eos_token_id": sorted({int(x) for x in stops if x is not None})
        }
        self.limit = getattr(config, "max_length", None) or 2**31
        self.max_new_tokens = min(own["max_new_tokens"] or _USUAL_COUNT, self.limit // 2)
        self.settings["max_new_tokens"] = self.max_new_tokens
        self.system = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, str]] = []

    def answer(
        self, message: str, write: Callable[[str], Any], notify: Callable[[str], Any]
    ) -> None:
        """Writes the answer as it comes. `notify` is told of anything that was cut."""
        turns = [*self.turns, {"role": "user", "content": message}]
        while len(prompt := self._prompt(turns)) + self.max_new_tokens > self.limit:
            if len(turns) == 1:
                raise UsageError(
                    f"That makes {len(prompt)} tokens, and the answer may have "
                    f"{self.max_new_tokens}, but the model reads at most {self.limit}. Say less."
                )
            turns = turns[2:]
            notify("The oldest question and answer no longer fit, and are forgotten.")
        # Padded to a power of two, so that few turns need a new compilation.
        padding = max(power_of_two(len(prompt)), _SHORTEST) - len(prompt)
        tokens, mask = [[0] * padding + prompt], [[False] * padding + [True] * len(prompt)]
        stream = TextStream.under(settings_of(self.model, self.settings), self.tokenizer, write, [])
        self.key, key = jax.random.split(self.key)
        options: Any = {
            "key": key,
            "callback": stream.add,
            "tokenizer": self.tokenizer,
            **self.settings,
        }
        generate(self.model, tokens, mask=np.array(mask), **options)
        stream.close()
        write("\n")
        if not stream.has_ended:
            notify(
                f"The answer was cut at {self.max_new_tokens} tokens; --max-new-tokens sets that."
            )
        self.turns = [*turns, {"role": "assistant", "content": stream.new_text}]

    def _prompt(self, turns: list[dict[str, str]]) -> list[int]:
        return self.tokenizer.apply_chat_template(self.system + turns, add_generation_prompt=True)
