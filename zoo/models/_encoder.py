"""What BERT and ViT share."""

import dataclasses
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo._kernels.attention import Implementation
from zoo.models._config import ACTIVATIONS, check_config


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    hidden_size: int = 768
    num_layers: int = 12
    num_heads: int = 12
    intermediate_size: int = 3072
    activation: str = "gelu"
    norm_eps: float = 1e-12
    dropout: float = 0.0
    init_std: float = 0.02
    labels: tuple[str, ...] | None = None
    remat: bool = False
    sequence_parallel: bool = False
    split_bias: bool = False
    attention_dropout: float = 0.0
    implementation: Implementation = None
    extras: str | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_config(self)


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


def blocks(c: EncoderConfig, *, post_norm: bool, qkv_bias: bool, key: PRNGKeyArray) -> nn.Stack:
    dim = c.hidden_size
    options: dict[str, Any] = {"init_std": c.init_std, "split_bias": c.split_bias}

    def block(key: PRNGKeyArray) -> nn.Block:
        k1, k2 = jax.random.split(key)
        activation = ACTIVATIONS[c.activation]
        return nn.Block(
            nn.Attention(
                dim,
                c.num_heads,
                dropout=c.attention_dropout,
                implementation=c.implementation,
                use_bias=qkv_bias,
                output_bias=True,
                **options,
                key=k1,
            ),
            nn.FeedForward(dim, c.intermediate_size, activation, **options, key=k2),
            nn.LayerNorm(dim, c.norm_eps),
            nn.LayerNorm(dim, c.norm_eps),
            post_norm=post_norm,
            dropout=c.dropout,
            sequence_parallel=c.sequence_parallel,
        )

    return nn.Stack(block, c.num_layers, remat=c.remat, key=key)


def example_sizes(n: int) -> dict[str, Any]:
    widths = {"hidden_size": 4 * n, "intermediate_size": 6 * n}
    return {**widths, "num_layers": n, "num_heads": n, "num_classes": 3, "dropout": 0.1}
