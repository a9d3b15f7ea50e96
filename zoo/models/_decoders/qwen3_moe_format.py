"""Qwen3 with experts on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._decoders import llama_like
from zoo.models._decoders.qwen3_moe import Qwen3MoE, Qwen3MoEConfig, dense_layers
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    checked,
    other_settings,
)
from zoo.models._formats.names import Names

_KEYS: Keys = {
    **llama_like.GROUPED_KEYS,
    "vocab_size": Key("vocab_size", 151936),
    "hidden_size": Key("hidden_size", 2048),
    "intermediate_size": Key("intermediate_size", 6144),
    "num_hidden_layers": Key("num_layers", 24),
    "num_key_value_heads": Key("num_kv_heads", 4),
    "max_position_embeddings": Key("max_length", 32768),
    "sliding_window": Key("sliding_window", 4096),
    "num_experts": "num_experts",
    "num_local_experts": Key(same_as="num_experts"),  # as transformers 5 calls it
    "num_experts_per_tok": "top_k",
    "moe_intermediate_size": "expert_size",
    "norm_topk_prob": "normalise_top_k",
    "mlp_only_layers": "dense_layers",
    "decoder_sparse_step": Key(default=1),
    "router_aux_loss_coef": "balancing_weight",
    "attention_bias": "attention_bias",
    "max_window_layers": NO_EFFECT,
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> Qwen3MoEConfig:
    stored = checked(stored, _KEYS)
    if not stored.get("use_sliding_window"):
        stored["sliding_window"] = None
    listed, step = stored.get("mlp_only_layers") or (), stored["decoder_sparse_step"]
    layers = range(stored["num_hidden_layers"])
    stored["mlp_only_layers"] = [i for i in layers if i in listed or (i + 1) % step]
    return Qwen3MoEConfig(**llama_like.read(stored, "Qwen3Moe", _KEYS))


def _write(c: Qwen3MoEConfig) -> dict[str, Any]:
    sliding = {"use_sliding_window": c.sliding_window is not None}
    return llama_like.write(c, "qwen3_moe", "Qwen3Moe", _KEYS) | sliding


def _names(c: Qwen3MoEConfig) -> Names:
    def in_block(dense: bool) -> Names:
        feed_forward = llama_like.DENSE_NAMES if dense else llama_like.expert_names(c)
        return {**llama_like.ATTENTION_NAMES, **feed_forward}

    return llama_like.names(c, in_block, dense_layers(c))


FAMILY = Family(
    model=Qwen3MoE,
    model_types=("qwen3_moe",),
    read_config=_read,
    write_config=_write,
    names=_names,
    example=lambda n: Qwen3MoEConfig(
        **llama_like.example_sizes(n), num_experts=2 * n, top_k=2, expert_size=2 * n
    ),
    other_settings=other_settings(_KEYS),
    checkpoints={"qwen3_moe": "Qwen/Qwen3-30B-A3B"},
    **llama_like.FAMILY_OPTIONS,
)
