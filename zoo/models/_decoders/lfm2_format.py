"""LFM2 on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._decoders import llama_like
from zoo.models._decoders.lfm2 import LFM2, LFM2Config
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
from zoo.models._formats.names import Names, fused
from zoo.models._layering import repeated

_KEYS: Keys = {
    **{name: row for name, row in llama_like.GROUPED_KEYS.items() if name != "rms_norm_eps"},
    "vocab_size": Key("vocab_size", 65536),
    "hidden_size": Key("hidden_size", 2560),
    "intermediate_size": Key("intermediate_size", 12288),
    "num_hidden_layers": Key("num_layers", 32),
    "num_key_value_heads": Key("num_kv_heads", 8),
    "max_position_embeddings": Key("max_length", 128000),
    "bos_token_id": Key("bos_id", 1),
    "eos_token_id": Key("eos_id", 2),
    "norm_eps": "norm_eps",
    "conv_L_cache": "kernel_size",
    "conv_bias": "conv_bias",
    "rope_theta": Key(default=1e6),
    "tie_embedding": Key(same_as="tie_word_embeddings"),
    "block_ff_dim": Key(same_as="intermediate_size"),
    "block_auto_adjust_ff_dim": Key(default=True),
    "block_ffn_dim_multiplier": Key(default=1.0),
    "block_multiple_of": Key(default=256),
    "full_attn_idxs": BY_HAND,
    "hidden_act": Key("activation", only=("silu",)),
    r"block_(dim|norm_eps|\w+_init_scale|use_\w+)|conv_(dim\w*|use_\w+)": NO_EFFECT,
    "num_heads|use_pos_enc|theta": NO_EFFECT,
}
_SHARED = {
    "attention_norm": "operator_norm",
    "feed_forward_norm": "ffn_norm",
    "feed_forward.gate": "feed_forward.w1",
    "feed_forward.up": "feed_forward.w3",
    "feed_forward.down": "feed_forward.w2",
}
_ATTENTION = {
    "attention.output": "self_attn.out_proj",
    "attention.query_norm": "self_attn.q_layernorm",
    "attention.key_norm": "self_attn.k_layernorm",
}
_CONV: Names = {
    **fused("conv.in_proj", {f"attention.{x}": 1 for x in ("input_gate", "output_gate", "value")}),
    "attention.conv": "conv.conv",
    "attention.output": "conv.out_proj",
}


def _conv_layers(c: LFM2Config) -> list[bool]:
    return repeated(c.conv_layers, c.num_layers)


def _width(stored: Mapping[str, Any]) -> int:
    width, multiple = stored["intermediate_size"], stored["block_multiple_of"]
    if not stored["block_auto_adjust_ff_dim"]:
        return width
    if (factor := stored["block_ffn_dim_multiplier"]) is None:
        return 2 * width // 3
    return -(-int(factor * (2 * width // 3)) // multiple) * multiple


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> LFM2Config:
    stored = checked(stored, _KEYS)
    full, layers = stored.get("full_attn_idxs"), range(stored["num_hidden_layers"])
    conv = read_local_layers(stored, [full is not None and i not in full for i in layers], "conv")
    fields = llama_like.read(stored, "Lfm2", _KEYS)
    fields["intermediate_size"] = _width(stored)
    return LFM2Config(**fields, conv_layers=conv)


def _write(c: LFM2Config) -> dict[str, Any]:
    stored = llama_like.write(c, "lfm2", "Lfm2", _KEYS) | {"block_auto_adjust_ff_dim": False}
    return stored | write_local_layers(_conv_layers(c), "conv")


def _names(c: LFM2Config) -> Names:
    def in_block(is_conv: bool) -> Names:
        return {**(_CONV if is_conv else llama_like.ATTENTION_NAMES | _ATTENTION), **_SHARED}

    return llama_like.names(c, in_block, _conv_layers(c)) | {"norm": "model.embedding_norm"}


def _example(n: int) -> LFM2Config:
    sizes: dict[str, Any] = llama_like.example_sizes(n) | {"num_layers": 2 * n}
    return LFM2Config(**sizes, conv_layers=(True, False), conv_bias=True)


FAMILY = Family(
    model=LFM2,
    model_types=("lfm2",),
    read_config=_read,
    write_config=_write,
    names=_names,
    example=_example,
    other_settings=other_settings(_KEYS),
    checkpoints={"lfm2": "LiquidAI/LFM2-1.2B"},
    **llama_like.FAMILY_OPTIONS,
)
