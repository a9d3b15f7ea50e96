"""What the bidirectional transformers share, of text and of images."""

import dataclasses
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS, TransformerConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig(TransformerConfig):
    """What all their configs have.

    Args:
        hidden_size: the width of the residual stream.
        num_layers: the number of blocks.
        num_heads: the number of attention heads.
        intermediate_size: the feed-forward layers' width.
        activation: "gelu", "gelu_new", "relu" or "silu".
        norm_eps: is added to the norms' variances.
        dropout: of the embeddings and of each part's output.
        labels: the names of the classes.
        init_std: of the normal distribution that weights are drawn from.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
    """

    hidden_size: int = 768
    num_layers: int = 12
    num_heads: int = 12
    intermediate_size: int = 3072
    activation: str = "gelu"
    norm_eps: float = 1e-12
    dropout: float = 0.0
    init_std: float = 0.02
    labels: tuple[str, ...] | None = None
    split_bias: bool = False


KEYS = {
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "intermediate_size": "intermediate_size",
    "activation": "hidden_act",
    "norm_eps": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "init_std": "initializer_range",
}
NAMES = {
    "attention.output": "attention.output.dense",
    "feed_forward.up": "intermediate.dense",
    "feed_forward.down": "output.dense",
}


def attention(c: EncoderConfig, key: PRNGKeyArray, **changes: Any) -> nn.Attention:
    options: dict[str, Any] = {
        "dropout": c.attention_dropout,
        "use_bias": True,
        "output_bias": True,
        "split_bias": c.split_bias,
        "implementation": c.implementation,
        "init_std": c.init_std,
    }
    return nn.Attention(c.hidden_size, c.num_heads, **options | changes, key=key)


def feed_forward(c: EncoderConfig, key: PRNGKeyArray, **changes: Any) -> nn.FeedForward:
    options: dict[str, Any] = {"activation": ACTIVATIONS[c.activation], "init_std": c.init_std}
    options |= {"split_bias": c.split_bias} | changes
    return nn.FeedForward(c.hidden_size, c.intermediate_size, **options, key=key)


def block(c: EncoderConfig, attention: Any, feed_forward: Any, **changes: Any) -> nn.Block:
    options: dict[str, Any] = {
        "attention_norm": nn.LayerNorm(c.hidden_size, c.norm_eps),
        "feed_forward_norm": nn.LayerNorm(c.hidden_size, c.norm_eps),
        "dropout": c.dropout,
        "sequence_parallel": c.sequence_parallel,
    }
    return nn.Block(attention, feed_forward, **options | changes)


def blocks(
    c: EncoderConfig, key: PRNGKeyArray, *, post_norm: bool = False, **of_attention: Any
) -> nn.Stack:
    def layer(key: PRNGKeyArray) -> nn.Block:
        k1, k2 = jax.random.split(key)
        return block(c, attention(c, k1, **of_attention), feed_forward(c, k2), post_norm=post_norm)

    return nn.Stack(layer, c.num_layers, remat=c.remat, key=key)


def example_sizes(n: int) -> dict[str, Any]:
    widths = {"hidden_size": 4 * n, "intermediate_size": 6 * n}
    return {**widths, "num_layers": n, "num_heads": n, "num_classes": 3, "dropout": 0.1}
