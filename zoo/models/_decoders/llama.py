"""Llama, and with it Mistral, Qwen2 and Qwen3."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo._errors import UsageError
from zoo.models import _hugging_face as hf
from zoo.models._decoders import rotary_decoder as decoder
from zoo.models._family import Family
from zoo.nn._language_model import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(decoder.GroupedConfig):
    """The sizes of a `Llama`. Mistral adds a `sliding_window`, Qwen2 `qkv_bias`, Qwen3 `qk_norm`.

    Args:
        sliding_window: a token sees only those fewer than this many before it.
        qk_norm: whether each head's queries and keys are normalised.
        qkv_bias: whether queries, keys and values have biases.
        output_bias: whether the attention's output has one.
        feed_forward_bias: whether the feed-forward layers do.
    """

    sliding_window: int | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    feed_forward_bias: bool = False


def attention(c: LlamaConfig, key: PRNGKeyArray) -> nn.Attention:
    return decoder.attention(
        c,
        key,
        window=c.sliding_window,
        qk_norm_eps=c.norm_eps if c.qk_norm else None,
        use_bias=c.qkv_bias,
        output_bias=c.output_bias,
    )


class Llama(AbstractLanguageModel):
    """A causal language model with rotary positions, RMSNorm and gated feed-forward layers.

    Args:
        config: a `LlamaConfig`.
        key: for the initial values.
    """

    def __init__(self, config: LlamaConfig, *, key: PRNGKeyArray):
        def block(_: None, k1: PRNGKeyArray, k2: PRNGKeyArray) -> nn.Block:
            feed_forward = decoder.feed_forward(config, k2, use_bias=config.feed_forward_bias)
            return decoder.block(config, attention(config, k1), feed_forward)

        self.embedding, self.blocks, self.head = decoder.parts(config, block, key)
        self.norm, self.config = decoder.norm(config), config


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
    f"{decoder.OTHER_SETTINGS}|layer_types|use_sliding_window|max_window_layers|is_llama_config"
    "|use_mrope"
)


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
        **decoder.read(stored, kind.capitalize(), decoder.GROUPED_KEYS),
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
    stored = decoder.write(c, kind, kind.capitalize(), decoder.GROUPED_KEYS)
    stored["sliding_window"] = c.sliding_window
    stored |= {"attention_bias": c.output_bias, "mlp_bias": c.feed_forward_bias}
    if kind.startswith("qwen"):
        stored |= {"use_sliding_window": c.sliding_window is not None, "max_window_layers": 0}
    return stored


FAMILY = Family(
    model=Llama,
    model_types=("llama", "mistral", "qwen2", "qwen3"),
    read_config=_read,
    write_config=_write,
    names=lambda c: decoder.names(c, lambda _: decoder.ATTENTION_NAMES | decoder.DENSE_NAMES),
    example=lambda n: LlamaConfig(**decoder.example_sizes(n), qk_norm=True, tie_embeddings=True),
    other_settings=OTHER_SETTINGS,
    checkpoints={
        "llama": "HuggingFaceTB/SmolLM2-135M",
        "mistral": "mistralai/Mistral-7B-v0.1",
        "qwen2": "Qwen/Qwen2.5-0.5B",
        "qwen3": "Qwen/Qwen3-0.6B",
    },
    **decoder.FAMILY_OPTIONS,
)
