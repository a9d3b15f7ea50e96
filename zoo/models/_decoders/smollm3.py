"""SmolLM3."""

import dataclasses

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._decoders.config import GroupedConfig
from zoo.models._decoders.parts import causal_attention, gated_feed_forward
from zoo.models._layering import repeated, stacked
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmolLM3Config(GroupedConfig):
    """The sizes of a `SmolLM3`.

    Args:
        rotary_layers: whether each block rotates its queries and keys. The pattern repeats.
        local_layers: likewise, whether its attention has the window.
        sliding_window: there, a token sees only those fewer than this many before it.
        attention_bias: whether the attention's projections have biases.
        feed_forward_bias: whether the feed-forward layers do.
        pad_id: the token that transformers pads with.
    """

    tie_embeddings: bool = True
    rotary_layers: tuple[bool, ...] = (True, True, True, False)
    local_layers: tuple[bool, ...] = (False,)
    sliding_window: int | None = None
    attention_bias: bool = False
    feed_forward_bias: bool = False
    pad_id: int | None = None


class SmolLM3(AbstractLanguageModel):
    """Llama, with no positions in some of its blocks.

    Args:
        config: a `SmolLM3Config`.
        key: for the initial values.
    """

    def __init__(self, config: SmolLM3Config, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def norm(size: int = dim) -> nn.RMSNorm:
            return nn.RMSNorm(size, c.norm_eps)

        def block(kind: tuple[bool, bool], key: PRNGKeyArray) -> nn.Block:
            (rotates, is_local), (k1, k2) = kind, jax.random.split(key)
            attention = causal_attention(
                c,
                rotary=c.rotary if rotates else None,
                window=c.sliding_window if is_local else None,
                use_bias=c.attention_bias,
                key=k1,
            )
            feed_forward = gated_feed_forward(
                c, c.intermediate_size, use_bias=c.feed_forward_bias, key=k2
            )
            return nn.Block(
                attention, feed_forward, norm(), norm(), sequence_parallel=c.sequence_parallel
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = stacked(kinds_of(c), block, c.remat, keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])


def kinds_of(c: SmolLM3Config) -> list[tuple[bool, bool]]:
    patterns = (repeated(x, c.num_layers) for x in (c.rotary_layers, c.local_layers))
    return list(zip(*patterns, strict=True))
