"""OLMo 2."""

import dataclasses

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._decoders.config import GroupedConfig
from zoo.models._decoders.parts import causal_attention, gated_feed_forward
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class OLMo2Config(GroupedConfig):
    """The sizes of an `OLMo2`.

    Args:
        attention_bias: whether the attention's projections have biases.
    """

    norm_eps: float = 1e-5
    attention_bias: bool = False


def olmo_block(
    config: OLMo2Config, rotary: nn.Rotary, window: int | None, key: PRNGKeyArray
) -> nn.Block:
    c, dim, (k1, k2) = config, config.hidden_size, jax.random.split(key)

    def norm(size: int = dim) -> nn.RMSNorm:
        return nn.RMSNorm(size, c.norm_eps)

    attention = causal_attention(
        c,
        rotary=rotary,
        window=window,
        qk_norm=norm,
        qk_norm_across_heads=True,
        use_bias=c.attention_bias,
        key=k1,
    )
    feed_forward = gated_feed_forward(c, c.intermediate_size, key=k2)
    return nn.Block(
        attention,
        feed_forward,
        None,
        None,
        after_attention=norm(),
        after_feed_forward=norm(),
        sequence_parallel=c.sequence_parallel,
    )


class OLMo2(AbstractLanguageModel):
    """Llama with norms on each part's output instead of its input, and on queries and keys.

    Args:
        config: an `OLMo2Config`.
        key: for the initial values.
    """

    def __init__(self, config: OLMo2Config, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def block(key: PRNGKeyArray) -> nn.Block:
            return olmo_block(c, c.rotary, None, key)

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = nn.Stack(block, c.num_layers, remat=c.remat, key=keys[1])
        self.norm, self.head, self.config = nn.RMSNorm(dim, c.norm_eps), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])
