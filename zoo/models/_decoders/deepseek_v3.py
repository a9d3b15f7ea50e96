"""DeepSeek-V3."""

import dataclasses

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS
from zoo.models._decoders.config import DecoderConfig
from zoo.models._decoders.parts import gated_feed_forward
from zoo.models._layering import stacked
from zoo.nn import AbstractLanguageModel, yarn_scale


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepSeekV3Config(DecoderConfig):
    """The sizes of a `DeepSeekV3`.

    Args:
        query_rank: as in `zoo.nn.LatentAttention`, like the next five.
        kv_rank: the size of the vector that keys and values come from.
        content_size: of the part of a head's query and key that is not rotated.
        rotary_size: of the part that is.
        value_size: of a head's value.
        interleaved: whether neighbouring features are rotated together.
        yarn_strength: how much scores grow with the rotary `factor`: YaRN's `mscale_all_dim`.
        attention_bias: whether the attention's projections have biases.
        num_dense_layers: how many of the first blocks have no experts.
        num_experts: in each of the others.
        top_k: how many of them each token goes to.
        expert_size: the width of each.
        num_shared_experts: how many more there are, which every token goes to.
        num_groups: as in `zoo.nn.Routing`, like the next three.
        top_groups: how many groups a token's experts may come from.
        normalise_top_k: whether the chosen experts' scores are divided by their sum.
        routed_scale: they are then multiplied by this.
        bias_rate: as in `zoo.nn.Routing`. 0 keeps the routing bias frozen, as transformers does.
        capacity_factor: as in `zoo.nn.MixtureOfExperts`.
        balancing_weight: if given, `zoo.losses.language_modeling` adds the balancing loss times it.
    """

    query_rank: int | None = 1536
    kv_rank: int = 512
    content_size: int = 128
    rotary_size: int = 64
    value_size: int = 128
    interleaved: bool = True
    yarn_strength: float = 0.0
    attention_bias: bool = False
    num_dense_layers: int = dataclasses.field(default=3, metadata={"least": 0})
    num_experts: int = 256
    top_k: int = 8
    expert_size: int = 2048
    num_shared_experts: int = 1
    num_groups: int = 8
    top_groups: int = 4
    normalise_top_k: bool = True
    routed_scale: float = 2.5
    bias_rate: float = 0.001
    capacity_factor: float | None = None
    balancing_weight: float | None = None


class DeepSeekV3(AbstractLanguageModel):
    """Latent attention, and after a few dense blocks, shared and routed experts.

    Args:
        config: a `DeepSeekV3Config`.
        key: for the initial values.
    """

    def __init__(self, config: DeepSeekV3Config, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def norm(size: int = dim) -> nn.RMSNorm:
            return nn.RMSNorm(size, c.norm_eps)

        def experts(key: PRNGKeyArray) -> nn.MixtureOfExperts:
            k1, k2 = jax.random.split(key)
            routing = nn.Routing(
                scoring="sigmoid",
                normalise=c.normalise_top_k,
                scale=c.routed_scale,
                groups=c.num_groups,
                top_groups=c.top_groups,
                selection_bias=True,
                bias_rate=c.bias_rate,
            )
            return nn.MixtureOfExperts(
                dim,
                c.expert_size,
                c.num_experts,
                c.top_k,
                ACTIVATIONS[c.activation],
                capacity_factor=c.capacity_factor,
                routing=routing,
                shared=gated_feed_forward(c, c.num_shared_experts * c.expert_size, key=k1),
                init_std=c.init_std,
                key=k2,
            )

        def block(is_dense: bool, key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            attention = _attention(c, k1)
            feed_forward = (
                gated_feed_forward(c, c.intermediate_size, key=k2) if is_dense else experts(k2)
            )
            return nn.Block(
                attention, feed_forward, norm(), norm(), sequence_parallel=c.sequence_parallel
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = stacked(dense_layers(c), block, c.remat, keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])


def _attention(c: DeepSeekV3Config, key: PRNGKeyArray) -> nn.LatentAttention:
    growth = yarn_scale(c.rotary.factor, c.yarn_strength) ** 2
    return nn.LatentAttention(
        c.hidden_size,
        c.num_heads,
        kv_rank=c.kv_rank,
        query_rank=c.query_rank,
        content_size=c.content_size,
        rotary_size=c.rotary_size,
        value_size=c.value_size,
        rotary=c.rotary,
        interleaved=c.interleaved,
        scale=growth * (c.content_size + c.rotary_size) ** -0.5,
        dropout=c.attention_dropout,
        use_bias=c.attention_bias,
        implementation=c.implementation,
        init_std=c.init_std,
        key=key,
    )


def dense_layers(c: DeepSeekV3Config) -> list[bool]:
    return [i < c.num_dense_layers for i in range(c.num_layers)]
