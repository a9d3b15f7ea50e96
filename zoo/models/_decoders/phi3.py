"""Phi-3."""

import dataclasses

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._decoders.config import GroupedConfig
from zoo.models._decoders.parts import causal_attention, gated_feed_forward
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phi3Config(GroupedConfig):
    """The sizes of a `Phi3`. Its `rotary` may turn a fraction of each head.

    Args:
        sliding_window: a token sees only those fewer than this many before it.
        dropout: of each part's output.
        pad_id: the token that transformers pads with.
    """

    norm_eps: float = 1e-5
    sliding_window: int | None = None
    dropout: float = 0.0
    pad_id: int | None = None


class Phi3(AbstractLanguageModel):
    """Llama's mathematics, from checkpoints that fuse its projections.

    Args:
        config: a `Phi3Config`.
        key: for the initial values.
    """

    def __init__(self, config: Phi3Config, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def norm(size: int = dim) -> nn.RMSNorm:
            return nn.RMSNorm(size, c.norm_eps)

        def block(key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            attention = causal_attention(c, rotary=c.rotary, window=c.sliding_window, key=k1)
            feed_forward = gated_feed_forward(c, c.intermediate_size, key=k2)
            return nn.Block(
                attention,
                feed_forward,
                norm(),
                norm(),
                dropout=c.dropout,
                sequence_parallel=c.sequence_parallel,
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = nn.Stack(block, c.num_layers, remat=c.remat, key=keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])
