"""Llama, and with it Mistral, Qwen2 and Qwen3."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo._errors import UsageError
from zoo._kernels.attention import Implementation
from zoo.models import _hugging_face as hf
from zoo.models._config import ACTIVATIONS, check_config
from zoo.models._family import Family, StoredWeight
from zoo.nn._language_model import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The sizes of a `Llama`. Mistral adds a `sliding_window`, Qwen2 `qkv_bias`, Qwen3 `qk_norm`.

    Args:
        vocab_size: the number of tokens.
        hidden_size: the width of the residual stream.
        num_layers: the number of blocks.
        num_heads: the number of attention heads.
        num_kv_heads: the number of key and value heads; by default `num_heads`.
        head_size: by default `hidden_size // num_heads`.
        intermediate_size: the feed-forward layers' width.
        max_length: the longest text that `zoo.generate` will make.
        activation: "gelu", "gelu_new", "relu" or "silu".
        norm_eps: is added to the norms' variances.
        rotary: the rotary embedding of positions.
        sliding_window: a token sees only those fewer than this many before it.
        qk_norm: whether each head's queries and keys are normalised.
        qkv_bias: whether queries, keys and values have biases.
        output_bias: whether the attention's output has one.
        feed_forward_bias: whether the feed-forward layers do.
        tie_embeddings: whether the embedding's table also gives the logits.
        bos_id: the token that starts a text.
        eos_id: the token that ends one, or several.
        init_std: of the normal distribution that weights are drawn from.
        remat: whether the backward pass computes each block again, to save memory.
        sequence_parallel: whether `tensor` splits norms and residuals along the sequence.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
        attention_dropout: of the attention probabilities.
        implementation: "splash" or "cudnn" for a fused kernel, as in `zoo.nn.Attention`.
        extras: as JSON, what a checkpoint says beyond the model, such as how to generate. It is
            kept for export.
    """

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
    split_bias: bool = False
    attention_dropout: float = 0.0
    implementation: Implementation = None
    extras: str | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_config(self)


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
            dropout=c.attention_dropout,
            implementation=c.implementation,
            use_bias=c.qkv_bias,
            output_bias=c.output_bias,
            split_bias=c.split_bias,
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


class Llama(AbstractLanguageModel):
    """A causal language model with rotary positions, RMSNorm and gated feed-forward layers.

    Args:
        config: a `LlamaConfig`.
        key: for the initial values.
    """

    def __init__(self, config: LlamaConfig, *, key: PRNGKeyArray):
        def feed_forward(key: PRNGKeyArray) -> nn.FeedForward:
            return nn.FeedForward(
                config.hidden_size,
                config.intermediate_size,
                ACTIVATIONS[config.activation],
                gated=True,
                use_bias=config.feed_forward_bias,
                split_bias=config.split_bias,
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
    "attention_dropout": "attention_dropout",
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
# Where transformers' defaults for a model type differ from those of LlamaConfig.
_SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
MISTRAL_DEFAULTS = _SPECIAL_TOKENS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _SPECIAL_TOKENS,
    "mistral": MISTRAL_DEFAULTS | {"sliding_window": 4096},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}
OTHER_SETTINGS = (
    r"rope_(parameters|interleaved)|partial_rotary_factor|original_max_position_embeddings|clip_qkv"
    r"|\w+_logit_softcapping|layer_types|use_sliding_window|max_window_layers|pretraining_tp"
    r"|is_llama_config|use_mrope"
)


def read_common(stored: Mapping[str, Any]) -> dict[str, Any]:
    hf.architecture(stored, f"{stored['model_type'].capitalize()}ForCausalLM")
    # transformers 4 has rope_theta and rope_scaling; 5 has rope_parameters.
    rope = {**stored, **(stored.get("rope_scaling") or stored.get("rope_parameters") or {})}
    rope["rope_type"] = rope.get("rope_type", rope.get("type"))
    hf.require(rope, rope_type=("default", "llama3"), partial_rotary_factor=(1,))
    hf.require(rope, rope_interleaved=(False,), full_attention=(), clip_qkv=())
    hf.require(stored, attn_logit_softcapping=(), final_logit_softcapping=(), is_causal=(True,))
    length = stored.get("max_position_embeddings", LlamaConfig.max_length)
    rope.setdefault("original_max_position_embeddings", length)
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
    if c.qk_norm:
        kind = "qwen3"
    elif c.qkv_bias and not c.output_bias:
        kind = "qwen2"
    else:
        kind = "mistral" if c.sliding_window else "llama"
    stored = write_common(c, kind)
    stored |= {"attention_bias": c.output_bias, "mlp_bias": c.feed_forward_bias}
    if kind.startswith("qwen"):
        stored |= {"use_sliding_window": c.sliding_window is not None, "max_window_layers": 0}
    return stored


def common_names(feed_forward: Mapping[str, str]) -> dict[str, str | StoredWeight]:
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


def example_sizes(n: int) -> dict[str, Any]:
    widths = {"vocab_size": 53, "hidden_size": 8 * n, "intermediate_size": 6 * n}
    return {**widths, "num_layers": n, "num_heads": 2 * n, "num_kv_heads": n}


FAMILY = Family(
    model=Llama,
    model_types=("llama", "mistral", "qwen2", "qwen3"),
    read_config=_read,
    write_config=_write,
    names=lambda _: common_names({name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}),
    example=lambda n: LlamaConfig(**example_sizes(n), qk_norm=True, tie_embeddings=True),
    prefix="model.",
    tied={"lm_head.weight": "model.embed_tokens.weight"},
    other_settings=OTHER_SETTINGS,
    ignored=r".*rotary_emb\.inv_freq",
)
