"""Gemma 2 on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._decoders import llama_like
from zoo.models._decoders.gemma2 import Gemma2, Gemma2Config
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    BY_HAND,
    NO_EFFECT,
    Key,
    Keys,
    checked,
    other_settings,
    read_local_layers,
    write_local_layers,
)
from zoo.models._layering import repeated

KEYS: Keys = {
    **llama_like.GROUPED_KEYS,
    "vocab_size": Key("vocab_size", 256000),
    "hidden_size": Key("hidden_size", 2304),
    "intermediate_size": Key("intermediate_size", 9216),
    "num_hidden_layers": Key("num_layers", 26),
    "num_attention_heads": Key("num_heads", 8),
    "num_key_value_heads": Key("num_kv_heads", 4),
    "head_dim": Key("head_size", 256),
    "max_position_embeddings": Key("max_length", 8192),
    "bos_token_id": Key("bos_id", 2),
    "eos_token_id": Key("eos_id", 1),
    "hidden_activation": "activation",
    "sliding_window": "sliding_window",
    "query_pre_attn_scalar": "query_scalar",
    "final_logit_softcapping": "logit_cap",
    "attn_logit_softcapping": "score_cap",
    "attention_bias": "attention_bias",
    "use_bidirectional_attention": Key(only=(False,)),
    "sliding_window_pattern": BY_HAND,
    "sliding_window_size": NO_EFFECT,
    "hidden_act": NO_EFFECT,
    "clip_qkv": NO_EFFECT,
    "cache_implementation": NO_EFFECT,
}
_NAMES = (
    llama_like.ATTENTION_NAMES
    | llama_like.DENSE_NAMES
    | {
        "after_attention": "post_attention_layernorm",
        "feed_forward_norm": "pre_feedforward_layernorm",
        "after_feed_forward": "post_feedforward_layernorm",
    }
)


def local_layers(c: Gemma2Config) -> list[bool]:
    return repeated(c.local_layers, c.num_layers)


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> Gemma2Config:
    fields = llama_like.read(stored, "Gemma2", KEYS)
    return Gemma2Config(
        **fields, local_layers=read_local_layers(checked(stored, KEYS), (True, False))
    )


def _example(n: int) -> Gemma2Config:
    sizes: dict[str, Any] = llama_like.example_sizes(n) | {"num_layers": 2 * n}
    return Gemma2Config(**sizes, sliding_window=3, query_scalar=8, score_cap=2.0, logit_cap=3.0)


FAMILY = Family(
    model=Gemma2,
    model_types=("gemma2",),
    read_config=_read,
    write_config=lambda c: (
        llama_like.write(c, "gemma2", "Gemma2", KEYS) | write_local_layers(local_layers(c))
    ),
    names=lambda c: llama_like.names(c, lambda _: _NAMES, local_layers(c)),
    example=_example,
    other_settings=other_settings(KEYS),
    checkpoints={"gemma2": "google/gemma-2-2b"},
    **llama_like.FAMILY_OPTIONS,
)
