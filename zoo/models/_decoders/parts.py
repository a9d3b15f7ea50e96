"""Layers of the sizes that a decoder's config gives."""

from typing import Any

from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS, attention_options, layer_options
from zoo.models._decoders.config import DecoderConfig, GroupedConfig


def causal_attention(c: GroupedConfig, **options: Any) -> nn.Attention:
    """`options` are further arguments of `nn.Attention`."""
    options |= attention_options(c)
    return nn.Attention(
        c.hidden_size, c.num_heads, c.num_kv_heads, c.head_size, causal=True, **options
    )


def gated_feed_forward(
    c: DecoderConfig, width: int, *, use_bias: bool = False, key: PRNGKeyArray
) -> nn.FeedForward:
    return nn.FeedForward(
        c.hidden_size,
        width,
        ACTIVATIONS[c.activation],
        gated=True,
        use_bias=use_bias,
        **layer_options(c),
        key=key,
    )
