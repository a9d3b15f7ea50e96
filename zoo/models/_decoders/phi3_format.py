"""Phi-3 on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo import nn
from zoo._base import UsageError
from zoo.models._decoders import llama_like
from zoo.models._decoders.phi3 import Phi3, Phi3Config
from zoo.models._formats import rope
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    other_settings,
    require,
)
from zoo.models._formats.names import Names, fused

_KEYS: Keys = {
    **llama_like.GROUPED_KEYS,
    "vocab_size": Key("vocab_size", 32064),
    "hidden_size": Key("hidden_size", 3072),
    "intermediate_size": Key("intermediate_size", 8192),
    "max_position_embeddings": Key("max_length", 4096),
    "bos_token_id": Key("bos_id", 1),
    "eos_token_id": Key("eos_id", 32000),
    "pad_token_id": Key("pad_id", 32000),
    "sliding_window": "sliding_window",
    "resid_pdrop": "dropout",
    "attention_bias": Key(only=(False,)),
    "mlp_bias": Key(only=(False,)),
    "lm_head_bias": Key(only=(False,)),
    "embd_pdrop": NO_EFFECT,
    "auto_map": NO_EFFECT,
    "original_max_position_embeddings": Key(default=4096),  # it overrides rope_scaling's
    "full_attn_mod": NO_EFFECT,
    "interpolate_factor": NO_EFFECT,
}
_LONG = ("longrope", "su", "yarn")  # for this model type, all are names of LongRoPE


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> Phi3Config:
    settings = rope.settings_in(stored)
    require({"rope_type": rope.kind_of(settings)}, rope_type=("default", *_LONG))
    if rope.kind_of(settings) in _LONG:
        stored = {**stored, "rope_scaling": settings | {"rope_type": "longrope"}}
    return Phi3Config(**llama_like.read(stored, "Phi3", _KEYS, partial=True))


def _write(c: Phi3Config) -> dict[str, Any]:
    stored = llama_like.write(c, "phi3", "Phi3", _KEYS)
    if c.rotary.scaling == "longrope":
        stored["original_max_position_embeddings"] = c.rotary.original_length
    elif stored["rope_scaling"]:
        raise UsageError(f"For Phi-3, transformers has no scaling but LongRoPE, unlike {c.rotary}.")
    return stored


def _names(c: Phi3Config) -> Names:
    kv_heads = c.num_kv_heads or c.num_heads
    heads = {"attention.query": c.num_heads, "attention.key": kv_heads, "attention.value": kv_heads}
    block: Names = {
        **llama_like.ATTENTION_NAMES,
        **llama_like.DENSE_NAMES,
        **fused("self_attn.qkv_proj", heads),
        **fused("mlp.gate_up_proj", {"feed_forward.gate": 1, "feed_forward.up": 1}),
    }
    return llama_like.names(c, lambda _: block)


FAMILY = Family(
    model=Phi3,
    model_types=("phi3",),
    read_config=_read,
    write_config=_write,
    names=_names,
    example=lambda n: Phi3Config(**llama_like.example_sizes(n), rotary=nn.Rotary(fraction=0.5)),
    other_settings=other_settings(_KEYS),
    checkpoints={"phi3": "microsoft/Phi-3-mini-4k-instruct"},
    **llama_like.FAMILY_OPTIONS,
)
