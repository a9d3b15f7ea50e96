"""The text model of Qwen3.5 on the Hugging Face hub."""

import json
from collections.abc import Mapping
from typing import Any

from zoo import nn
from zoo._base import UsageError
from zoo.models._decoders import llama_like
from zoo.models._decoders.qwen3_5 import Kind, Qwen3_5, Qwen3_5Config, kinds_of
from zoo.models._formats import rope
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
from zoo.models._formats.names import Names, fused
from zoo.models._layering import repeated

_LINEAR = "linear_attention"
_DENSE: Keys = {
    **llama_like.GROUPED_KEYS,
    "vocab_size": Key("vocab_size", 248320),
    "intermediate_size": Key("intermediate_size", 12288),
    "num_hidden_layers": Key("num_layers", 32),
    "num_attention_heads": Key("num_heads", 16),
    "num_key_value_heads": Key("num_kv_heads", 4),
    "head_dim": Key("head_size", 256),
    "max_position_embeddings": Key("max_length", 32768),
    "linear_num_value_heads": "num_recurrent_heads",
    "linear_num_key_heads": "num_recurrent_key_heads",
    "linear_key_head_dim": "recurrent_key_size",
    "linear_value_head_dim": "recurrent_value_size",
    "linear_conv_kernel_dim": "kernel_size",
    "attention_bias": "attention_bias",
    "partial_rotary_factor": Key(default=0.25),
    "full_attention_interval": Key(default=4),
    "attn_output_gate": Key(only=(True,)),
    "output_gate_type": Key(only=("swish", "silu")),
    "use_sliding_window": Key(only=(False,)),
    "mlp_only_layers": Key(only=([],)),
    r"mtp_\w+|mamba_ssm_dtype": NO_EFFECT,
}
WITH_EXPERTS: Keys = {
    **_DENSE,
    "hidden_size": Key("hidden_size", 2048),
    "num_hidden_layers": Key("num_layers", 40),
    "num_key_value_heads": Key("num_kv_heads", 2),
    "num_experts": Key("num_experts", 256),
    "num_experts_per_tok": "top_k",
    "moe_intermediate_size": "expert_size",
    "shared_expert_intermediate_size": "shared_size",
    "router_aux_loss_coef": Key("balancing_weight", 0.001),
    "norm_topk_prob": NO_EFFECT,  # transformers always does
}
_BY_TYPE = {"qwen3_5_text": ("Qwen3_5", _DENSE), "qwen3_5_moe_text": ("Qwen3_5Moe", WITH_EXPERTS)}
_SHARED_EXPERT = {"feed_forward.shared_gate": "mlp.shared_expert_gate"} | {
    f"feed_forward.shared.{x}": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")
}


def read_fields(stored: Mapping[str, Any], name: str, keys: Keys) -> dict[str, Any]:
    stored = checked(stored, keys)
    layers = range(stored["num_hidden_layers"])
    usual = [(i + 1) % stored["full_attention_interval"] != 0 for i in layers]
    recurrent = read_local_layers(stored, usual, _LINEAR)
    return llama_like.read(stored, name, keys, partial=True) | {"recurrent_layers": recurrent}


def write_fields(c: Qwen3_5Config, model_type: str, name: str, keys: Keys) -> dict[str, Any]:
    stored = llama_like.write(c, model_type, name, keys)
    stored |= {"partial_rotary_factor": c.rotary.fraction}
    stored |= write_local_layers(repeated(c.recurrent_layers, c.num_layers), _LINEAR)
    if "router_aux_loss_coef" in stored:
        stored["router_aux_loss_coef"] = c.balancing_weight or 0.0
    return stored


def _write(c: Qwen3_5Config) -> dict[str, Any]:
    if c.num_experts and not c.normalise_top_k:
        raise UsageError("For Qwen3.5, transformers has only normalise_top_k=True. Use Qwen3Next.")
    model_type = "qwen3_5_moe_text" if c.num_experts else "qwen3_5_text"
    stored = write_fields(c, model_type, *_BY_TYPE[model_type])
    stored["rope_parameters"] = (stored.pop("rope_scaling") or {"rope_type": "default"}) | {
        "rope_theta": stored.pop("rope_theta"),
        "partial_rotary_factor": c.rotary.fraction,
        **json.loads(c.sections or "{}"),
    }
    return stored


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> Qwen3_5Config:
    sections = {name: x for name, x in rope.settings_in(stored).items() if name.startswith("mrope")}
    fields = read_fields(stored, *_BY_TYPE[stored["model_type"]])
    return Qwen3_5Config(**fields, sections=json.dumps(sections) if sections else None)


def names_with(c: Qwen3_5Config, projections: Names) -> Names:
    """The whole table, given the rows of the recurrent layers' inputs."""
    recurrent: Names = {
        **projections,
        **fused("linear_attn.conv1d", {f"{path}_conv": x for path, x in widths(c).items()}),
        "attention.log_decay_rate": "linear_attn.A_log",
        "attention.decay_bias": "linear_attn.dt_bias",
        "attention.norm": "linear_attn.norm",
        "attention.output": "linear_attn.out_proj",
    }
    halves = {"attention.query": 1, "attention.gate": 1}
    gated = fused("self_attn.q_proj", halves, interleave=c.num_heads)

    def in_block(kind: Kind) -> Names:
        experts = {**llama_like.expert_names(c), **_SHARED_EXPERT}
        return {
            **llama_like.ATTENTION_NAMES,
            **(recurrent if kind.is_recurrent else gated),
            **(llama_like.DENSE_NAMES if kind.is_dense else experts),
        }

    return llama_like.names(c, in_block, kinds_of(c))


def widths(c: Qwen3_5Config) -> dict[str, int]:
    """Of a recurrent layer's queries, keys and values."""
    keys = c.num_recurrent_key_heads * c.recurrent_key_size
    values = c.num_recurrent_heads * c.recurrent_value_size
    return {"attention.query": keys, "attention.key": keys, "attention.value": values}


def _names(c: Qwen3_5Config) -> Names:
    projections: Names = {
        **fused("linear_attn.in_proj_qkv", widths(c)),
        "attention.gate": "linear_attn.in_proj_z",
        "attention.rate": "linear_attn.in_proj_b",
        "attention.decay": "linear_attn.in_proj_a",
    }
    return names_with(c, projections)


def example(n: int) -> Qwen3_5Config:
    sizes: dict[str, Any] = llama_like.example_sizes(n) | {"num_layers": 2 * n}
    sizes |= {"num_recurrent_heads": 2 * n, "num_recurrent_key_heads": n}
    sizes |= {"recurrent_key_size": 4, "recurrent_value_size": 3, "kernel_size": 3}
    return Qwen3_5Config(**sizes, recurrent_layers=(True, False), rotary=nn.Rotary(fraction=0.5))


FAMILY = Family(
    model=Qwen3_5,
    model_types=tuple(_BY_TYPE),
    wrapped_in={"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"},
    read_config=_read,
    write_config=_write,
    names=_names,
    example=example,
    carried=r"mtp\..*",  # predicts further tokens
    other_settings=other_settings(WITH_EXPERTS),
    checkpoints={"qwen3_5": "Qwen/Qwen3.5-0.8B", "qwen3_5_moe": "Qwen/Qwen3.5-35B-A3B"},
    **llama_like.FAMILY_OPTIONS,
)
