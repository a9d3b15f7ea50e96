"""SmolLM3 on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._decoders import llama_like
from zoo.models._decoders.smollm3 import SmolLM3, SmolLM3Config, kinds_of
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    checked,
    other_settings,
    read_local_layers,
    write_local_layers,
)

_KEYS: Keys = {
    **llama_like.GROUPED_KEYS,
    "vocab_size": Key("vocab_size", 128256),
    "hidden_size": Key("hidden_size", 2048),
    "num_hidden_layers": Key("num_layers", 36),
    "num_attention_heads": Key("num_heads", 16),
    "num_key_value_heads": Key("num_kv_heads", 4),
    "max_position_embeddings": Key("max_length", 32768),
    "bos_token_id": Key("bos_id", 128000),
    "eos_token_id": Key("eos_id", 128001),
    "pad_token_id": Key("pad_id", 128004),
    "sliding_window": "sliding_window",
    "attention_bias": "attention_bias",
    "mlp_bias": "feed_forward_bias",
    "rope_theta": Key(default=2e6),
    "no_rope_layer_interval": Key(default=4),
    "max_window_layers": NO_EFFECT,
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> SmolLM3Config:
    stored = checked(stored, _KEYS)
    layers = range(stored["num_hidden_layers"])
    # Despite its name, no_rope_layers is 1 where a layer rotates.
    listed = stored.get("no_rope_layers") or [
        (i + 1) % stored["no_rope_layer_interval"] for i in layers
    ]
    rotates = tuple(bool(listed[i]) for i in layers)
    slides = bool(stored.get("use_sliding_window") and stored.get("sliding_window"))
    local = read_local_layers(stored, [slides and not x for x in rotates])
    fields = llama_like.read(stored, "SmolLM3", _KEYS)
    return SmolLM3Config(**fields, rotary_layers=rotates, local_layers=local)


def _write(c: SmolLM3Config) -> dict[str, Any]:
    rotates, local = zip(*kinds_of(c), strict=True)
    return {
        **llama_like.write(c, "smollm3", "SmolLM3", _KEYS),
        **write_local_layers([x and c.sliding_window is not None for x in local]),
        "no_rope_layers": list(map(int, rotates)),
        "use_sliding_window": any(local),
    }


def _example(n: int) -> SmolLM3Config:
    sizes: dict[str, Any] = llama_like.example_sizes(n) | {"num_layers": 2 * n}
    return SmolLM3Config(**sizes, rotary_layers=(True, False))


FAMILY = Family(
    model=SmolLM3,
    model_types=("smollm3",),
    read_config=_read,
    write_config=_write,
    names=lambda c: llama_like.names(
        c, lambda _: llama_like.ATTENTION_NAMES | llama_like.DENSE_NAMES, kinds_of(c)
    ),
    example=_example,
    other_settings=other_settings(_KEYS),
    checkpoints={"smollm3": "HuggingFaceTB/SmolLM3-3B"},
    **llama_like.FAMILY_OPTIONS,
)
