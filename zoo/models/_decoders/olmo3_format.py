"""Olmo 3 on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._decoders import llama_like, olmo2_format
from zoo.models._decoders.olmo3 import OLMo3, OLMo3Config
from zoo.models._formats import rope
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    Keys,
    architecture,
    checked,
    other_settings,
    read_keys,
    read_local_layers,
    write_local_layers,
)
from zoo.models._layering import repeated

_KEYS: Keys = {**olmo2_format.KEYS, "sliding_window": "sliding_window"}


def _local_layers(c: OLMo3Config) -> list[bool]:
    return repeated(c.local_layers, c.num_layers)


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> OLMo3Config:
    stored = {"num_hidden_layers": OLMo3Config.num_layers, **checked(stored, _KEYS)}
    architecture(stored, "Olmo3ForCausalLM")
    theta = stored.get("rope_theta") or 500_000
    length = stored.get("max_position_embeddings", OLMo3Config.max_length)
    everywhere = rope.settings_by_layer(stored, "full_attention", theta)
    return OLMo3Config(
        **read_keys(stored, _KEYS),
        rotary=rope.read(
            everywhere | (stored.get("rope_scaling") or {}) | {"truncate": True}, length
        ),
        local_rotary=rope.read(rope.settings_by_layer(stored, "sliding_attention", theta), length),
        local_layers=read_local_layers(stored, OLMo3Config.local_layers),
    )


def _write(c: OLMo3Config) -> dict[str, Any]:
    return {
        **llama_like.write(c, "olmo3", "Olmo3", _KEYS),
        **write_local_layers(_local_layers(c)),
        **rope.write_by_layer(everywhere=c.rotary, local=c.local_rotary),
    }


def _example(n: int) -> OLMo3Config:
    sizes: dict[str, Any] = llama_like.example_sizes(n) | {"num_layers": 2 * n}
    return OLMo3Config(**sizes, sliding_window=3, local_layers=(True, False))


FAMILY = Family(
    model=OLMo3,
    model_types=("olmo3",),
    read_config=_read,
    write_config=_write,
    names=lambda c: llama_like.names(c, lambda _: olmo2_format.NAMES, _local_layers(c)),
    example=_example,
    other_settings=other_settings(_KEYS),
    checkpoints={"olmo3": "allenai/Olmo-3-7B-Instruct"},
    **llama_like.FAMILY_OPTIONS,
)
