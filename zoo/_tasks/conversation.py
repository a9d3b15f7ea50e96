"""Talking with a language model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from zoo._base import UsageError
from zoo._generation import TextStream, generate
from zoo._sharding import to_host
from zoo.data import Tokenizer, end_of_answer

_SHORTEST = 64  # tokens in a padded prompt


class Conversation:
    """Keeps the conversation. `sampling` has the options of `zoo.generate`."""

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        system: str | None,
        max_new_tokens: int,
        seed: int,
        **sampling: Any,
    ):
        self.tokenizer = tokenizer
        ending = end_of_answer(self.tokenizer)  # and there must be a template
        self.model, self.sampling, self.key = model, sampling, jax.random.key(seed)
        config = getattr(self.model, "config", None)
        stops = [ending, *np.ravel(np.array(getattr(config, "eos_id", None), object))]
        self.stops = sorted({int(token) for token in stops if token is not None})
        self.limit = getattr(config, "max_length", None) or 2**31
        self.max_new_tokens = min(max_new_tokens, self.limit // 2)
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
        padding = max(2 ** (len(prompt) - 1).bit_length(), _SHORTEST) - len(prompt)
        tokens, mask = [[0] * padding + prompt], [[False] * padding + [True] * len(prompt)]
        stream = TextStream(self.tokenizer, write, [], self.stops)
        self.key, key = jax.random.split(self.key)
        options = {"eos_id": self.stops, "key": key, "callback": stream.add, **self.sampling}
        new = generate(self.model, tokens, self.max_new_tokens, np.array(mask), **options)
        stream.close()
        write("\n")
        said = [token for token in to_host(new)[0].tolist() if token not in self.stops]
        if len(said) == self.max_new_tokens:
            notify(f"The answer was cut at {len(said)} tokens; --max-new-tokens sets that.")
        self.turns = [*turns, {"role": "assistant", "content": self.tokenizer.decode(said)}]

    def _prompt(self, turns: list[dict[str, str]]) -> list[int]:
        return self.tokenizer.apply_chat_template(self.system + turns, add_generation_prompt=True)
