"""Qwen3-Next on the Hugging Face hub."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zoo.models._decoders import qwen3_5_format
from zoo.models._decoders.qwen3_5 import Qwen3_5Config
from zoo.models._decoders.qwen3_next import Qwen3Next
from zoo.models._formats.keys import (
    Key,
    Keys,
    checked,
    other_settings,
)
from zoo.models._formats.names import Names, fused

_KEYS: Keys = {
    **qwen3_5_format.WITH_EXPERTS,
    "vocab_size": Key("vocab_size", 151936),
    "intermediate_size": Key("intermediate_size", 5632),
    "num_hidden_layers": Key("num_layers", 48),
    "num_experts": Key("num_experts", 512),
    "num_experts_per_tok": Key("top_k", 10),
    "norm_topk_prob": "normalise_top_k",
    "mlp_only_layers": "dense_layers",
    "decoder_sparse_step": Key(default=1),
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> Qwen3_5Config:
    fields = qwen3_5_format.read_fields(stored, "Qwen3Next", _KEYS)
    step = checked(stored, _KEYS)["decoder_sparse_step"]
    listed = fields.get("dense_layers") or ()
    fields["dense_layers"] = [
        i for i in range(fields["num_layers"]) if i in listed or (i + 1) % step
    ]
    fields["num_experts"] = fields["num_experts"] or None
    return Qwen3_5Config(**fields)


def _write(c: Qwen3_5Config) -> dict[str, Any]:
    stored = qwen3_5_format.write_fields(c, "qwen3_next", "Qwen3Next", _KEYS)
    return stored | {"num_experts": c.num_experts or 0}


def _names(c: Qwen3_5Config) -> Names:
    widths, heads = qwen3_5_format.widths(c), c.num_recurrent_key_heads
    widths["attention.gate"] = widths["attention.value"]
    rates = {"attention.rate": 1, "attention.decay": 1}
    return qwen3_5_format.names_with(
        c,
        fused("linear_attn.in_proj_qkvz", widths, interleave=heads)
        | fused("linear_attn.in_proj_ba", rates, interleave=heads),
    )


def _example(n: int) -> Qwen3_5Config:
    experts: dict[str, Any] = {"num_experts": 2 * n, "top_k": 2, "balancing_weight": 0.001}
    return dataclasses.replace(
        qwen3_5_format.example(n), **experts, expert_size=2 * n, shared_size=n
    )


FAMILY = dataclasses.replace(
    qwen3_5_format.FAMILY,
    model=Qwen3Next,
    model_types=("qwen3_next",),
    wrapped_in={},
    read_config=_read,
    write_config=_write,
    names=_names,
    example=_example,
    other_settings=other_settings(_KEYS),
    checkpoints={"qwen3_next": "Qwen/Qwen3-Next-80B-A3B-Instruct"},
)
