"""What a checkpoint says beyond its model. A config keeps that as JSON, in its field `extras`."""

import json
from typing import Any, NamedTuple

# transformers' settings that change which tokens come out, with the values that do not.
GENERATION_SETTINGS: dict[str, Any] = {
    "do_sample": False,
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "num_beams": 1,
    "length_penalty": 1,
    "early_stopping": False,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "renormalize_logits": False,
    **dict.fromkeys(("min_new_tokens", "max_new_tokens", "max_length")),
    **dict.fromkeys(("eos_token_id", "forced_bos_token_id", "forced_eos_token_id", "stop_strings")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")),
    **dict.fromkeys(("language", "task", "forced_decoder_ids")),  # of speech
}
GENERATION_LACKED: dict[str, Any] = {
    "num_return_sequences": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    "return_timestamps": False,
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("force_words_ids", "constraints", "dola_layers", "watermarking_config")),
}
SAMPLING_LACKED: dict[str, Any] = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
}


class Layout(NamedTuple):
    """How a checkpoint holds its model, where there are several ways. An export does the same."""

    wrapper: dict[str, Any] | None = None  # the config.json around a text_config
    prefixes: dict[str, str] | None = None  # from starts of the family's names to the stored ones
    fused_experts: bool = False  # whether one tensor holds all of a layer's
    carried: int | None = None  # a checksum of the tensors that the model does not use

    def stored_name(self, name: str) -> str:
        for ours, stored in (self.prefixes or {}).items():
            if name.startswith(ours):
                return stored + name.removeprefix(ours)
        return name


class Extras(NamedTuple):
    config: dict[str, Any]  # the keys of config.json that the model has no field for
    generation: dict[str, Any] | None  # generation_config.json
    layout: Layout = Layout()

    @classmethod
    def of(cls, config: Any) -> "Extras":
        if (text := vars(config).get("extras")) is None:
            return cls({}, None)
        fields = json.loads(text)
        return cls(**fields | {"layout": Layout(**fields.get("layout", {}))})

    def as_field(self) -> str | None:
        fields = {"config": self.config, "generation": self.generation}
        if self.layout != Layout():
            fields["layout"] = self.layout._asdict()
        return json.dumps(fields, sort_keys=True) if any(fields.values()) else None

    def generation_settings(self) -> dict[str, Any]:
        """Older checkpoints have them in config.json."""
        if self.generation is not None:
            return dict(self.generation)
        # transformers once wrote its defaults there, and no longer takes them for a choice.
        defaults = {"max_length": 20, "top_k": 50}
        return {name: x for name, x in self.config.items() if x != defaults.get(name)}
