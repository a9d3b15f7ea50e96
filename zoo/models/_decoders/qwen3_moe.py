"""Qwen3 with experts."""

import dataclasses

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS
from zoo.models._decoders.config import GroupedConfig
from zoo.models._decoders.parts import causal_attention, gated_feed_forward
from zoo.models._layering import stacked
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3MoEConfig(GroupedConfig):
    """The sizes of a `Qwen3MoE`.

    Args:
        num_experts: in each block that has them.
        top_k: how many of them each token goes to.
        expert_size: the width of each.
        normalise_top_k: whether the chosen experts' shares add up to 1.
        dense_layers: the numbers of the blocks that have one feed-forward layer instead.
        capacity_factor: as in `zoo.nn.MixtureOfExperts`.
        balancing_weight: `zoo.losses.language_modeling` adds the balancing loss times this.
        sliding_window: a token sees only those fewer than this many before it.
        attention_bias: whether the attention's projections have biases.
    """

    num_experts: int = 128
    top_k: int = 8
    expert_size: int = 768
    normalise_top_k: bool = False
    dense_layers: tuple[int, ...] = ()
    capacity_factor: float | None = None
    balancing_weight: float = 0.001
    sliding_window: int | None = None
    attention_bias: bool = False


class Qwen3MoE(AbstractLanguageModel):
    """Qwen3 with a mixture of many narrow experts in its blocks.

    Args:
        config: a `Qwen3MoEConfig`.
        key: for the initial values.
    """

    def __init__(self, config: Qwen3MoEConfig, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def norm(size: int = dim) -> nn.RMSNorm:
            return nn.RMSNorm(size, c.norm_eps)

        def feed_forward(is_dense: bool, key: PRNGKeyArray) -> nn.FeedForward | nn.MixtureOfExperts:
            if is_dense:
                return gated_feed_forward(c, c.intermediate_size, key=key)
            return nn.MixtureOfExperts(
                dim,
                c.expert_size,
                c.num_experts,
                c.top_k,
                ACTIVATIONS[c.activation],
                capacity_factor=c.capacity_factor,
                routing=nn.Routing(normalise=c.normalise_top_k),
                init_std=c.init_std,
                key=key,
            )

        def block(is_dense: bool, key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            attention = causal_attention(
                c,
                rotary=c.rotary,
                window=c.sliding_window,
                qk_norm=norm,
                use_bias=c.attention_bias,
                key=k1,
            )
            return nn.Block(
                attention,
                feed_forward(is_dense, k2),
                norm(),
                norm(),
                sequence_parallel=c.sequence_parallel,
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = stacked(dense_layers(c), block, c.remat, keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])


def dense_layers(c: Qwen3MoEConfig) -> list[bool]:
    return [i in c.dense_layers for i in range(c.num_layers)]
