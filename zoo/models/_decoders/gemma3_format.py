"""The text model of Gemma 3 on the Hugging Face hub."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zoo.models._decoders import gemma2_format, llama_like
from zoo.models._decoders.gemma3 import Gemma3, Gemma3Config
from zoo.models._formats import rope
from zoo.models._formats.keys import (
    Key,
    Keys,
    architecture,
    checked,
    read_keys,
    read_local_layers,
    write_local_layers,
)

_KEYS: Keys = {
    **gemma2_format.KEYS,
    "vocab_size": Key("vocab_size", 262208),
    "max_position_embeddings": Key("max_length", 131072),
    "attn_logit_softcapping": Key("score_cap", only=()),  # transformers does not apply it
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> Gemma3Config:
    stored = checked(stored, _KEYS)
    architecture(stored, "Gemma3ForCausalLM")
    everywhere = rope.settings_by_layer(stored, "full_attention", stored.get("rope_theta", 1e6))
    local = rope.settings_by_layer(
        stored, "sliding_attention", stored.get("rope_local_base_freq", 1e4)
    )
    pattern = [True] * (stored.get("sliding_window_pattern", 6) - 1) + [False]
    length = stored["max_position_embeddings"]
    return Gemma3Config(
        **read_keys(stored, _KEYS),
        rotary=rope.read(everywhere | (stored.get("rope_scaling") or {}), length),
        local_rotary=rope.read(local, length),
        local_layers=read_local_layers(stored, pattern),
    )


def _write(c: Gemma3Config) -> dict[str, Any]:
    return {
        **llama_like.write(c, "gemma3_text", "Gemma3", _KEYS),
        **write_local_layers(gemma2_format.local_layers(c)),
        **rope.write_by_layer(everywhere=c.rotary, local=c.local_rotary),
        "rope_local_base_freq": c.local_rotary.theta,
    }


def _example(n: int) -> Gemma3Config:
    sizes: dict[str, Any] = llama_like.example_sizes(n) | {"num_layers": 2 * n}
    return Gemma3Config(**sizes, sliding_window=3, local_layers=(True, False), query_scalar=8)


FAMILY = dataclasses.replace(
    gemma2_format.FAMILY,
    model=Gemma3,
    model_types=("gemma3_text",),
    read_config=_read,
    write_config=_write,
    example=_example,
    checkpoints={"gemma3_text": "google/gemma-3-1b-pt", "gemma3": "google/gemma-3-4b-it"},
    wrapped_in={"gemma3": "gemma3_text"},
)
