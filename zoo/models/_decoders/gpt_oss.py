"""gpt-oss."""

import dataclasses

import jax
from jaxtyping import Array, PRNGKeyArray

from zoo import nn
from zoo.models._decoders.config import GroupedConfig
from zoo.models._decoders.parts import causal_attention
from zoo.models._layering import repeated, stacked
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPTOSSConfig(GroupedConfig):
    """The sizes of a `GPTOSS`. Its `intermediate_size` is that of each expert.

    Args:
        num_experts: in each block.
        top_k: how many of them each token goes to.
        steepness: their activation is `x * sigmoid(steepness * x)`, whatever `activation` says.
        clamp: as in `zoo.nn.MixtureOfExperts`.
        capacity_factor: likewise.
        balancing_weight: `zoo.losses.language_modeling` adds the balancing loss times this.
        local_layers: whether each block's attention has the window. The pattern repeats.
        sliding_window: there, a token sees only those fewer than this many before it.
        attention_bias: whether the attention's projections have biases.
    """

    norm_eps: float = 1e-5
    num_experts: int = 128
    top_k: int = 4
    steepness: float = 1.702
    clamp: float = 7.0
    capacity_factor: float | None = None
    balancing_weight: float = 0.001
    local_layers: tuple[bool, ...] = (True, False)
    sliding_window: int | None = 128
    attention_bias: bool = True


@dataclasses.dataclass(frozen=True)
class Swish:
    steepness: float

    def __call__(self, x: Array) -> Array:
        return x * jax.nn.sigmoid(self.steepness * x)


class GPTOSS(AbstractLanguageModel):
    """A mixture of experts with biases and clamped gates, and attention with sinks.

    Args:
        config: a `GPTOSSConfig`.
        key: for the initial values.
    """

    def __init__(self, config: GPTOSSConfig, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def norm(size: int = dim) -> nn.RMSNorm:
            return nn.RMSNorm(size, c.norm_eps)

        def block(is_local: bool, key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            attention = causal_attention(
                c,
                rotary=c.rotary,
                window=c.sliding_window if is_local else None,
                sinks=True,
                use_bias=c.attention_bias,
                key=k1,
            )
            feed_forward = nn.MixtureOfExperts(
                dim,
                c.intermediate_size,
                c.num_experts,
                c.top_k,
                Swish(c.steepness),
                use_bias=True,
                clamp=c.clamp,
                capacity_factor=c.capacity_factor,
                init_std=c.init_std,
                key=k2,
            )
            return nn.Block(
                attention, feed_forward, norm(), norm(), sequence_parallel=c.sequence_parallel
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = stacked(repeated(c.local_layers, c.num_layers), block, c.remat, keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])
