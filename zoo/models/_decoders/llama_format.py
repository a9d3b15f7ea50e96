"""Llama, Mistral, Qwen2 and Qwen3 on the Hugging Face hub."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zoo._base import UsageError
from zoo.models._decoders import llama_like
from zoo.models._decoders.llama import Llama, LlamaConfig
from zoo.models._formats import rope
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    BY_HAND,
    NO_EFFECT,
    Key,
    Keys,
    checked,
    other_settings,
    require,
)

_GROWTH = "llama_4_scaling_beta"
LLAMA: Keys = {
    **llama_like.GROUPED_KEYS,
    "bos_token_id": Key("bos_id", 1),
    "eos_token_id": Key("eos_id", 2),
    "layer_types": BY_HAND,
    "use_sliding_window": BY_HAND,
    "max_window_layers": BY_HAND,
    "is_llama_config": NO_EFFECT,
    "use_mrope": NO_EFFECT,
}
MISTRAL: Keys = {
    **LLAMA,
    "intermediate_size": Key("intermediate_size", 14336),
    "num_key_value_heads": Key("num_kv_heads", 8),
    "max_position_embeddings": Key("max_length", 131072),
    "sliding_window": Key("sliding_window", 4096),
}
_QWEN2: Keys = {
    **llama_like.GROUPED_KEYS,
    "vocab_size": Key("vocab_size", 151936),
    "intermediate_size": Key("intermediate_size", 22016),
    "num_key_value_heads": Key("num_kv_heads", 32),
    "max_position_embeddings": Key("max_length", 32768),
}
_QWEN3: Keys = {**_QWEN2, "head_dim": Key("head_size", 128)}
_MINISTRAL3: Keys = {
    **MISTRAL,
    "vocab_size": Key("vocab_size", 131072),
    "num_hidden_layers": Key("num_layers", 34),
    "head_dim": Key("head_size", 128),
    "max_position_embeddings": Key("max_length", 262144),
    "rms_norm_eps": Key("norm_eps", 1e-5),
    "sliding_window": "sliding_window",
    "rope_parameters": Key(
        default={"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "attention_factor": 1.0}
        | {"original_max_position_embeddings": 16384, _GROWTH: 0.1}
    ),
}
_BY_TYPE = {"llama": LLAMA, "mistral": MISTRAL, "qwen2": _QWEN2, "qwen3": _QWEN3}
_BY_TYPE |= {"ministral3": _MINISTRAL3}


def _qwen_window(stored: Mapping[str, Any]) -> int | None:
    if not stored.get("use_sliding_window") or stored.get("sliding_window", 4096) is None:
        return None
    first, depth = stored.get("max_window_layers", 28), stored.get("num_hidden_layers", 32)
    sliding = {i >= first for i in range(depth)}
    if kinds := stored.get("layer_types"):
        sliding = {kind == "sliding_attention" for kind in kinds}
    if len(sliding) > 1:
        raise UsageError(
            "config.json gives a sliding_window to only some layers (layer_types, "
            "max_window_layers), which zoo does not implement."
        )
    return stored.get("sliding_window", 4096) if sliding == {True} else None


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> LlamaConfig:
    kind = stored["model_type"]
    if kind == "mistral":
        require(stored, layer_types=(["sliding_attention"] * stored.get("num_hidden_layers", 32),))
    fields = llama_like.read(stored, kind.capitalize(), _BY_TYPE.get(kind, llama_like.GROUPED_KEYS))
    if kind.startswith("qwen"):
        fields["sliding_window"] = _qwen_window(stored)
    if kind == "ministral3":
        settings = rope.settings_in(checked(stored, _MINISTRAL3))
        fields["query_growth"] = settings[_GROWTH]
        length = settings["original_max_position_embeddings"] or fields["max_length"]
        fields["rotary"] = dataclasses.replace(fields["rotary"], original_length=length)
    biased = kind in ("llama", "qwen3") and stored.get("attention_bias", False)
    return LlamaConfig(
        **fields,
        qk_norm=kind == "qwen3",
        qkv_bias=biased or kind == "qwen2",
        output_bias=biased,
        feed_forward_bias=kind == "llama" and stored.get("mlp_bias", False),
    )


def _write(c: LlamaConfig) -> dict[str, Any]:
    if c.query_growth:
        kind = "ministral3"
    elif c.qk_norm:
        kind = "qwen3"
    elif c.qkv_bias and not c.output_bias:
        kind = "qwen2"
    else:
        kind = "mistral" if c.sliding_window else "llama"
    stored = llama_like.write(c, kind, kind.capitalize(), llama_like.GROUPED_KEYS)
    stored["sliding_window"] = c.sliding_window
    stored |= {"attention_bias": c.output_bias, "mlp_bias": c.feed_forward_bias}
    if kind.startswith("qwen"):
        stored |= {"use_sliding_window": c.sliding_window is not None, "max_window_layers": 0}
    if kind == "ministral3":
        stored["rope_parameters"] = (stored.pop("rope_scaling") or {"rope_type": "default"}) | {
            "rope_theta": stored.pop("rope_theta"),
            "original_max_position_embeddings": c.rotary.original_length,
            _GROWTH: c.query_growth,
        }
    return stored


FAMILY = Family(
    model=Llama,
    model_types=("llama", "mistral", "ministral3", "qwen2", "qwen3"),
    wrapped_in={"mistral3": "mistral"},
    read_config=_read,
    write_config=_write,
    names=lambda c: llama_like.names(
        c, lambda _: llama_like.ATTENTION_NAMES | llama_like.DENSE_NAMES
    ),
    example=lambda n: LlamaConfig(**llama_like.example_sizes(n), qk_norm=True, tie_embeddings=True),
    other_settings=other_settings(LLAMA),
    checkpoints={
        "llama": "HuggingFaceTB/SmolLM2-135M",
        "mistral": "mistralai/Mistral-7B-v0.1",
        "ministral3": "mistralai/Ministral-3-3B-Instruct-2512",
        "mistral3": "mistralai/Mistral-Small-3.2-24B-Instruct-2506",
        "qwen2": "Qwen/Qwen2.5-0.5B",
        "qwen3": "Qwen/Qwen3-0.6B",
    },
    **llama_like.FAMILY_OPTIONS,
)
