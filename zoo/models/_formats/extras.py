"""What a checkpoint says beyond its model. A config keeps that as JSON, in its field `extras`."""

import json
from typing import Any, NamedTuple

# The settings of generation that change which tokens come out, with the values that do not.
NEUTRAL_GENERATION: dict[str, Any] = {
    "do_sample": False,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "min_p": None,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "exponential_decay_length_penalty": None,
    "bad_words_ids": None,
    "sequence_bias": None,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "stop_strings": None,
}


class Extras(NamedTuple):
    config: dict[str, Any]  # the keys of config.json that the model has no field for
    generation: dict[str, Any] | None  # generation_config.json

    @classmethod
    def of(cls, config: Any) -> "Extras":
        text = vars(config).get("extras")
        return cls({}, None) if text is None else cls(**json.loads(text))

    def as_field(self) -> str | None:
        return json.dumps(self._asdict(), sort_keys=True) if any(self) else None

    def generation_settings(self) -> dict[str, Any]:
        """Those that are not neutral. Older checkpoints have them in config.json."""
        stored = self.config if self.generation is None else self.generation
        return {
            name: stored[name]
            for name, neutral in NEUTRAL_GENERATION.items()
            if stored.get(name) not in (None, neutral)
        }
