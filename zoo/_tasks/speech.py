"""Writing down speech with a Whisper."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from zoo._base import UsageError, first_few
from zoo._generation import Sampling, fulfil, make_request
from zoo._sharding import to_host
from zoo._tasks.task import Loaded, Table, Task
from zoo.data import SoundFormat
from zoo.models import Extras


@dataclasses.dataclass(frozen=True)
class Speech(Task):
    name, kinds, does = "speech", ("speech",), "takes sound"

    sound: SoundFormat | None = None

    @classmethod
    def of_checkpoint(cls, name: str, model: Any, read_special_tokens: bool) -> Self:
        given = Task.of_checkpoint(name, model, read_special_tokens).given
        return cls(given, SoundFormat.from_pretrained(name))

    def predict(self, loaded: Loaded, inputs: Sequence[str], language: str | None = None) -> Table:
        """For each stretch of each file: its name, the second at which it starts, and its text."""
        model, tokenizer = loaded.model, self.tokenizer
        extras = Extras.of(model.config)
        settings = extras.config | (extras.generation or {})
        languages = _languages(settings, language, loaded.name)
        sound = self.sound or SoundFormat(num_mels=model.config.num_mels)
        stops = np.array(model.config.eos_id or [], np.int32).reshape(-1)
        vocabulary = np.arange(model.config.vocab_size)
        never = np.isin(vocabulary, settings.get("suppress_tokens") or [])
        not_first = never | np.isin(vocabulary, settings.get("begin_suppress_tokens") or [])

        def likeliest(spectrogram: Any, prompt: list[int], count: int, banned: Any) -> list[int]:
            request = make_request(model, [spectrogram], None, prompt, count)
            sampling = Sampling(None, None, None, stops, jax.random.key(0), np.stack(banned))
            return to_host(fulfil(model, request, sampling))[0].tolist()

        def text_of(spectrogram: Any) -> str:
            prompt = [model.config.start_id]
            if languages:
                prompt += likeliest(spectrogram, prompt, 1, [~np.isin(vocabulary, languages)] * 2)
                prompt.append(settings["task_to_id"]["transcribe"])
            prompt.append(settings["no_timestamps_token_id"])
            new = likeliest(
                spectrogram, prompt, model.config.max_length - len(prompt), [not_first, never]
            )
            return tokenizer.decode([token for token in new if token not in stops]).strip()

        return ["id", "second", "text"], (
            (file, i * sound.seconds, text_of(spectrogram))
            for file in inputs
            for i, spectrogram in enumerate(sound.read(file))
        )


def _languages(settings: Mapping[str, Any], asked: str | None, source: str) -> list[int]:
    """The tokens of those that the model may choose from; none if it knows only English."""
    if "no_timestamps_token_id" not in settings:
        raise UsageError(
            f"{source} does not say how a transcript starts. Give it the generation_config.json of "
            "the Whisper that it was tuned from."
        )
    if not settings.get("is_multilingual", "lang_to_id" in settings):
        if asked not in (None, "en"):
            raise UsageError(f"{source} knows only English. Leave out --language.")
        return []
    tokens = {name.strip("<|>"): token for name, token in settings["lang_to_id"].items()}
    if asked is not None and asked not in tokens:
        raise UsageError(f"{source} has no language {asked!r}, but {first_few(tokens, 100)}.")
    return list(tokens.values()) if asked is None else [tokens[asked]]
