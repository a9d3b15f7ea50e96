"""Llama, and with it Mistral, Qwen2 and Qwen3."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo._errors import UsageError
from zoo.models import _family as hf
from zoo.models._decoder import AbstractDecoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """Mistral adds a `sliding_window`, Qwen2 `qkv_bias`, and Qwen3 `qk_norm`."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    num_layers: int = 32
    num_heads: int = 32
    num_kv_heads: int | None = None
    head_size: int | None = None
    intermediate_size: int = 11008
    max_length: int = 2048
    activation: str = "silu"
    norm_eps: float = 1e-6
    rotary: nn.Rotary = dataclasses.field(default_factory=nn.Rotary)
    sliding_window: int | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    feed_forward_bias: bool = False
    tie_embeddings: bool = False
    init_std: float = 0.02
    bos_id: int | None = None
    eos_id: int | tuple[int, ...] | None = None
    remat: bool = False
    sequence_parallel: bool = False

    def __post_init__(self) -> None:
        hf.check_config(self)


def build_parts(
    c: LlamaConfig, feed_forward: Callable[[PRNGKeyArray], Any], key: PRNGKeyArray
) -> tuple[nn.Embedding, nn.Stack, nn.RMSNorm, nn.OutputHead | None]:
    dim, std, keys = c.hidden_size, c.init_std, jax.random.split(key, 3)

    def block(key: PRNGKeyArray) -> nn.Block:
        k1, k2 = jax.random.split(key)
        attention = nn.Attention(
            dim,
            c.num_heads,
            c.num_kv_heads,
            c.head_size,
            causal=True,
            window=c.sliding_window,
            rotary=c.rotary,
            qk_norm_eps=c.norm_eps if c.qk_norm else None,
            use_bias=c.qkv_bias,
            output_bias=c.output_bias,
            init_std=std,
            key=k1,
        )
        norms = nn.RMSNorm(dim, c.norm_eps), nn.RMSNorm(dim, c.norm_eps)
        return nn.Block(attention, feed_forward(k2), *norms, sequence_parallel=c.sequence_parallel)

    return (
        nn.Embedding(c.vocab_size, dim, init_std=std, key=keys[0]),
        nn.Stack(block, c.num_layers, remat=c.remat, key=keys[1]),
        nn.RMSNorm(dim, c.norm_eps),
        None if c.tie_embeddings else nn.OutputHead(dim, c.vocab_size, init_std=std, key=keys[2]),
    )


class Llama(AbstractDecoder):
    """A causal language model with rotary positions, RMSNorm and gated feed-forward layers."""

    def __init__(self, config: LlamaConfig, *, key: PRNGKeyArray):
        def feed_forward(key: PRNGKeyArray) -> nn.FeedForward:
            return nn.FeedForward(
                config.hidden_size,
                config.intermediate_size,
                hf.ACTIVATIONS[config.activation],
                gated=True,
                use_bias=config.feed_forward_bias,
                init_std=config.init_std,
                key=key,
            )

        self.embedding, self.blocks, self.norm, self.head = build_parts(config, feed_forward, key)
        self.config = config


_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "intermediate_size": "intermediate_size",
    "max_length": "max_position_embeddings",
    "activation": "hidden_act",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "init_std": "initializer_range",
    "bos_id": "bos_token_id",
    "eos_id": "eos_token_id",
}
_SCALING_KEYS = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_length": "original_max_position_embeddings",
}
# Where transformers' defaults for a model type differ from Llama's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
}


def read_common(stored: Mapping[str, Any]) -> dict[str, Any]:
    hf.architecture(stored, f"{stored['model_type'].capitalize()}ForCausalLM")
    # transformers 4 has rope_theta and rope_scaling; 5 has rope_parameters.
    rope = {**stored, **(stored.get("rope_scaling") or stored.get("rope_parameters") or {})}
    rope["rope_type"] = rope.get("rope_type", rope.get("type"))
    hf.require(rope, rope_type=("default", "llama3"), partial_rotary_factor=(1,))
    hf.require(rope, rope_interleaved=(False,), full_attention=(), clip_qkv=())
    hf.require(stored, attn_logit_softcapping=(), final_logit_softcapping=())
    scaling = hf.read_keys(rope, _SCALING_KEYS) if rope["rope_type"] == "llama3" else {}
    rotary = nn.Rotary(float(rope.get("rope_theta", 10_000)), **scaling)
    return {**hf.read_keys(stored, _KEYS), "rotary": rotary}


def write_common(config: LlamaConfig, model_type: str) -> dict[str, Any]:
    scaling = {"rope_type": "llama3", **hf.write_keys(config.rotary, _SCALING_KEYS)}
    return {
        "model_type": model_type,
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        **hf.write_keys(config, _KEYS),
        "num_key_value_heads": config.num_kv_heads or config.num_heads,
        "head_dim": config.head_size or config.hidden_size // config.num_heads,
        "rope_theta": config.rotary.theta,
        "rope_scaling": None if config.rotary.factor == 1 else scaling,
        "sliding_window": config.sliding_window,
    }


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
    stored = {**_DEFAULTS.get(kind, {}), **stored}
    biased = kind in ("llama", "qwen3") and stored.get("attention_bias", False)
    window = stored["sliding_window"] if kind == "mistral" else None
    if kind == "mistral":
        hf.require(
            stored, layer_types=(["sliding_attention"] * stored.get("num_hidden_layers", 32),)
        )
    return LlamaConfig(
        **read_common(stored),
        sliding_window=_qwen_window(stored) if kind.startswith("qwen") else window,
        qk_norm=kind == "qwen3",
        qkv_bias=biased or kind == "qwen2",
        output_bias=biased,
        feed_forward_bias=kind == "llama" and stored.get("mlp_bias", False),
    )


def _write(c: LlamaConfig) -> dict[str, Any]:
    kind = "mistral" if c.sliding_window else "llama"
    kind = "qwen3" if c.qk_norm else "qwen2" if c.qkv_bias and not c.output_bias else kind
    stored = write_common(c, kind)
    stored |= {"attention_bias": c.output_bias, "mlp_bias": c.feed_forward_bias}
    if kind.startswith("qwen"):
        stored |= {"use_sliding_window": c.sliding_window is not None, "max_window_layers": 0}
    return stored


def common_names(feed_forward: Mapping[str, str]) -> dict[str, str | hf.Tensor]:
    block = {
        "attention_norm": "input_layernorm",
        "attention.query": "self_attn.q_proj",
        "attention.key": "self_attn.k_proj",
        "attention.value": "self_attn.v_proj",
        "attention.output": "self_attn.o_proj",
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "feed_forward_norm": "post_attention_layernorm",
        **{f"feed_forward.{path}": name for path, name in feed_forward.items()},
    }
    return {
        "embedding": "model.embed_tokens",
        **hf.in_blocks("model.layers.{}.", block),
        "norm": "model.norm",
        "head": "lm_head",
    }


FAMILY = hf.Family(
    Llama,
    ("llama", "mistral", "qwen2", "qwen3"),
    _read,
    _write,
    lambda _: common_names({name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}),
    prefix="model.",
    ignored=r".*rotary_emb\.inv_freq",
    tied="lm_head.weight",
)
