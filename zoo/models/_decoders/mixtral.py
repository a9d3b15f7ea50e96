"""Mixtral: Llama with a mixture of experts in each block."""

import dataclasses

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo._base import UsageError
from zoo.models._config import ACTIVATIONS
from zoo.models._decoders.llama import LlamaConfig, llama_attention
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixtralConfig(LlamaConfig):
    """The sizes of a `Mixtral`: those of a `LlamaConfig`, and these.

    Args:
        num_experts: in each block.
        top_k: how many of them each token goes to.
        capacity_factor: as in `zoo.nn.MixtureOfExperts`.
        balancing_weight: `zoo.losses.language_modeling` adds the balancing loss times this.
    """

    num_experts: int = 8
    top_k: int = 2
    capacity_factor: float | None = None
    balancing_weight: float = 0.001


class Mixtral(AbstractLanguageModel):
    """Llama with a mixture of experts in each block.

    Args:
        config: a `MixtralConfig`.
        key: for the initial values.
    """

    def __init__(self, config: MixtralConfig, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        if c.feed_forward_bias:
            raise UsageError("Experts have no biases. Leave feed_forward_bias False.")

        def norm() -> nn.RMSNorm:
            return nn.RMSNorm(dim, c.norm_eps)

        def block(key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            attention = llama_attention(c, k1)
            experts = nn.MixtureOfExperts(
                dim,
                c.intermediate_size,
                c.num_experts,
                c.top_k,
                ACTIVATIONS[c.activation],
                capacity_factor=c.capacity_factor,
                init_std=c.init_std,
                key=k2,
            )
            return nn.Block(
                attention, experts, norm(), norm(), sequence_parallel=c.sequence_parallel
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = nn.Stack(block, c.num_layers, remat=c.remat, key=keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])
