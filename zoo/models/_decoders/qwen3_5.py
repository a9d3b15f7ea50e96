"""The text model of Qwen3.5, with or without experts."""

import dataclasses
from typing import NamedTuple

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS
from zoo.models._decoders.config import GroupedConfig
from zoo.models._decoders.parts import causal_attention, gated_feed_forward
from zoo.models._layering import repeated, stacked
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3_5Config(GroupedConfig):
    """The sizes of a `Qwen3_5` or a `Qwen3Next`.

    Args:
        recurrent_layers: whether each block has a `zoo.nn.GatedDeltaNet` in the place of
            attention. The pattern repeats.
        num_recurrent_heads: its `num_heads`.
        num_recurrent_key_heads: its `num_key_heads`.
        recurrent_key_size: its `key_size`.
        recurrent_value_size: its `value_size`.
        kernel_size: of its convolutions.
        attention_bias: whether the attention's projections have biases.
        num_experts: in each block that has them; by default none has.
        top_k: how many of them each token goes to.
        expert_size: the width of each.
        shared_size: that of a further one, which every token goes to.
        normalise_top_k: whether the chosen experts' shares add up to 1.
        dense_layers: the numbers of the blocks that have one feed-forward layer instead.
        capacity_factor: as in `zoo.nn.MixtureOfExperts`.
        balancing_weight: `zoo.losses.language_modeling` adds the balancing loss times this.
        sections: as JSON, how the rotary frequencies are shared among an image's three kinds of
            position. For text those are equal, so it is only kept for export.
    """

    rotary: nn.Rotary = dataclasses.field(default_factory=lambda: nn.Rotary(fraction=0.25))
    recurrent_layers: tuple[bool, ...] = (True, True, True, False)
    num_recurrent_heads: int = 32
    num_recurrent_key_heads: int = 16
    recurrent_key_size: int = 128
    recurrent_value_size: int = 128
    kernel_size: int = 4
    attention_bias: bool = False
    num_experts: int | None = None
    top_k: int = 8
    expert_size: int = 512
    shared_size: int = 512
    normalise_top_k: bool = True
    dense_layers: tuple[int, ...] = ()
    capacity_factor: float | None = None
    balancing_weight: float | None = None
    sections: str | None = dataclasses.field(default=None, repr=False)


class Kind(NamedTuple):
    is_recurrent: bool
    is_dense: bool


def kinds_of(c: Qwen3_5Config) -> list[Kind]:
    return [
        Kind(is_recurrent, c.num_experts is None or i in c.dense_layers)
        for i, is_recurrent in enumerate(repeated(c.recurrent_layers, c.num_layers))
    ]


class Qwen3_5(AbstractLanguageModel):
    """A causal language model with the gated delta rule in most blocks, and gated attention.

    Args:
        config: a `Qwen3_5Config`.
        key: for the initial values.
    """

    def __init__(self, config: Qwen3_5Config, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def norm(size: int = dim) -> nn.RMSNorm:
            return nn.RMSNorm(size, c.norm_eps, zero_centred=True)

        def mixer(is_recurrent: bool, key: PRNGKeyArray) -> nn.GatedDeltaNet | nn.Attention:
            if is_recurrent:
                return nn.GatedDeltaNet(
                    dim,
                    c.num_recurrent_heads,
                    c.num_recurrent_key_heads,
                    c.recurrent_key_size,
                    c.recurrent_value_size,
                    kernel_size=c.kernel_size,
                    activation=ACTIVATIONS[c.activation],
                    eps=c.norm_eps,
                    init_std=c.init_std,
                    key=key,
                )
            return causal_attention(
                c, rotary=c.rotary, qk_norm=norm, gated=True, use_bias=c.attention_bias, key=key
            )

        def experts(key: PRNGKeyArray) -> nn.MixtureOfExperts:
            k1, k2 = jax.random.split(key)
            return nn.MixtureOfExperts(
                dim,
                c.expert_size,
                c.num_experts or 0,
                c.top_k,
                ACTIVATIONS[c.activation],
                capacity_factor=c.capacity_factor,
                routing=nn.Routing(normalise=c.normalise_top_k),
                shared=gated_feed_forward(c, c.shared_size, key=k1),
                shared_gate=True,
                init_std=c.init_std,
                key=k2,
            )

        def block(kind: Kind, key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            feed_forward = (
                gated_feed_forward(c, c.intermediate_size, key=k2) if kind.is_dense else experts(k2)
            )
            return nn.Block(
                mixer(kind.is_recurrent, k1),
                feed_forward,
                norm(),
                norm(),
                sequence_parallel=c.sequence_parallel,
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = stacked(kinds_of(c), block, c.remat, keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])
