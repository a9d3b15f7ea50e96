"""Llama, and with it Mistral, Qwen2 and Qwen3."""

import dataclasses

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._decoders.config import GroupedConfig
from zoo.models._decoders.parts import causal_attention, gated_feed_forward
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(GroupedConfig):
    """The sizes of a `Llama`. Mistral adds a `sliding_window`, Qwen2 `qkv_bias`, Qwen3 `qk_norm`.

    Args:
        sliding_window: a token sees only those fewer than this many before it.
        qk_norm: whether each head's queries and keys are normalised.
        qkv_bias: whether queries, keys and values have biases.
        output_bias: whether the attention's output has one.
        feed_forward_bias: whether the feed-forward layers do.
        query_growth: as in `zoo.nn.Attention`. Ministral 3 has it.
    """

    sliding_window: int | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    feed_forward_bias: bool = False
    query_growth: float = 0.0


def llama_attention(c: LlamaConfig, key: PRNGKeyArray) -> nn.Attention:
    def norm(size: int) -> nn.RMSNorm:
        return nn.RMSNorm(size, c.norm_eps)

    return causal_attention(
        c,
        rotary=c.rotary,
        window=c.sliding_window,
        qk_norm=norm if c.qk_norm else None,
        use_bias=c.qkv_bias,
        output_bias=c.output_bias,
        query_growth=c.query_growth,
        key=key,
    )


class Llama(AbstractLanguageModel):
    """A causal language model with rotary positions, RMSNorm and gated feed-forward layers.

    Args:
        config: a `LlamaConfig`.
        key: for the initial values.
    """

    def __init__(self, config: LlamaConfig, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def norm() -> nn.RMSNorm:
            return nn.RMSNorm(dim, c.norm_eps)

        def block(key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            attention = llama_attention(c, k1)
            feed_forward = gated_feed_forward(
                c, c.intermediate_size, use_bias=c.feed_forward_bias, key=k2
            )
            return nn.Block(
                attention, feed_forward, norm(), norm(), sequence_parallel=c.sequence_parallel
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = nn.Stack(block, c.num_layers, remat=c.remat, key=keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])
