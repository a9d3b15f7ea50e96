"""gpt-oss on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._decoders import llama_like
from zoo.models._decoders.gpt_oss import GPTOSS, GPTOSSConfig
from zoo.models._formats.family import Family, StoredWeight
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

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
_KEYS: Keys = {
    **llama_like.GROUPED_KEYS,
    "vocab_size": Key("vocab_size", 201088),
    "hidden_size": Key("hidden_size", 2880),
    "intermediate_size": Key("intermediate_size", 2880),
    "num_hidden_layers": Key("num_layers", 36),
    "num_attention_heads": Key("num_heads", 64),
    "num_key_value_heads": Key("num_kv_heads", 8),
    "head_dim": Key("head_size", 64),
    "max_position_embeddings": Key("max_length", 131072),
    "num_local_experts": "num_experts",
    "num_experts": Key(same_as="num_local_experts"),
    "num_experts_per_tok": "top_k",
    "swiglu_alpha": "steepness",
    "swiglu_limit": "clamp",
    "router_aux_loss_coef": "balancing_weight",
    "sliding_window": "sliding_window",
    "attention_bias": "attention_bias",
    "rope_theta": Key(default=150_000.0),
    "rope_parameters": Key(default=_YARN | {"original_max_position_embeddings": 4096}),
    "experts_per_token|initial_context_length": NO_EFFECT,
}


def _local_layers(c: GPTOSSConfig) -> list[bool]:
    return repeated(c.local_layers, c.num_layers)


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> GPTOSSConfig:
    local = read_local_layers(checked(stored, _KEYS), GPTOSSConfig.local_layers)
    return GPTOSSConfig(**llama_like.read(stored, "GptOss", _KEYS), local_layers=local)


def _write(c: GPTOSSConfig) -> dict[str, Any]:
    stored = llama_like.write(c, "gpt_oss", "GptOss", _KEYS) | write_local_layers(_local_layers(c))
    return stored | {"rope_scaling": stored["rope_scaling"] or {"rope_type": "default"}}


def _names(c: GPTOSSConfig) -> Names:
    # The features of a gate take turns with those that they act on.
    turns: dict[str, Any] = {"kept": 1, "interleave": c.intermediate_size}
    weights = {"feed_forward.gate": 1, "feed_forward.up": 1}
    biases = {"feed_forward.gate_bias": 1, "feed_forward.up_bias": 1}
    block: Names = {
        **llama_like.ATTENTION_NAMES,
        "attention.sinks": "self_attn.sinks",
        "feed_forward.router": "mlp.router",
        **fused("mlp.experts.gate_up_proj", weights, transposed=True, **turns),
        **fused("mlp.experts.gate_up_proj_bias", biases, **turns),
        "feed_forward.down": StoredWeight(name="mlp.experts.down_proj", transposed=True, kept=1),
        "feed_forward.down_bias": "mlp.experts.down_proj_bias",
    }
    return llama_like.names(c, lambda _: block, _local_layers(c))


def _example(n: int) -> GPTOSSConfig:
    sizes: dict[str, Any] = llama_like.example_sizes(n) | {"num_layers": 2 * n}
    return GPTOSSConfig(**sizes, num_experts=2 * n, top_k=2, sliding_window=3, clamp=1.0)


FAMILY = Family(
    model=GPTOSS,
    model_types=("gpt_oss",),
    read_config=_read,
    write_config=_write,
    names=_names,
    example=_example,
    other_settings=other_settings(_KEYS),
    checkpoints={"gpt_oss": "openai/gpt-oss-20b"},
    **llama_like.FAMILY_OPTIONS,
)
