"""GPT-NeoX and Pythia on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo import nn
from zoo.models._decoders import llama_like
from zoo.models._decoders.gpt_neox import GPTNeoX, GPTNeoXConfig
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    other_settings,
)
from zoo.models._formats.names import QKV, Names, fused, in_blocks

_KEYS: Keys = {
    **{key: row for key, row in llama_like.KEYS.items() if key != "rms_norm_eps"},
    "vocab_size": Key("vocab_size", 50432),
    "hidden_size": Key("hidden_size", 6144),
    "num_hidden_layers": Key("num_layers", 44),
    "num_attention_heads": Key("num_heads", 64),
    "intermediate_size": Key("intermediate_size", 24576),
    "bos_token_id": Key("bos_id", 0),
    "eos_token_id": Key("eos_id", 2),
    "layer_norm_eps": "norm_eps",
    "use_parallel_residual": "parallel",
    "attention_bias": "attention_bias",
    "hidden_dropout": "dropout",
    "classifier_dropout": NO_EFFECT,
    r"\w+_dropout_prob": NO_EFFECT,
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> GPTNeoXConfig:
    own_names = {
        "rope_theta": stored.get("rotary_emb_base", 10_000),
        "partial_rotary_factor": stored.get("rotary_pct", 0.25),
    }
    stored = {**stored, **own_names}
    return GPTNeoXConfig(**llama_like.read(stored, "GPTNeoX", _KEYS, partial=True))


def _write(c: GPTNeoXConfig) -> dict[str, Any]:
    own_names = {"rotary_emb_base": c.rotary.theta, "rotary_pct": c.rotary.fraction}
    return llama_like.write(c, "gpt_neox", "GPTNeoX", _KEYS) | own_names


def _names(c: GPTNeoXConfig) -> Names:
    block: Names = {
        "attention_norm": "input_layernorm",
        **fused("attention.query_key_value", QKV, interleave=c.num_heads),
        "attention.output": "attention.dense",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.up": "mlp.dense_h_to_4h",
        "feed_forward.down": "mlp.dense_4h_to_h",
    }
    return {
        "embedding": "gpt_neox.embed_in",
        **in_blocks("gpt_neox.layers.{}.", block),
        "norm": "gpt_neox.final_layer_norm",
        "head": "embed_out",
    }


FAMILY = Family(
    model=GPTNeoX,
    model_types=("gpt_neox",),
    read_config=_read,
    write_config=_write,
    names=_names,
    example=lambda n: GPTNeoXConfig(
        **llama_like.example_sizes(n, grouped=False), rotary=nn.Rotary(fraction=0.5)
    ),
    prefix="gpt_neox.",
    tied={"embed_out.weight": "gpt_neox.embed_in.weight"},
    ignored=r".*\.attention\.((masked_)?bias|rotary_emb\.inv_freq)",
    other_settings=other_settings(_KEYS),
    checkpoints={"gpt_neox": "EleutherAI/pythia-70m"},
)
