"""Olmo 3."""

import dataclasses

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS, attention_options, layer_options
from zoo.models._decoders.olmo2 import OLMo2Config
from zoo.models._layering import repeated, stacked
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class OLMo3Config(OLMo2Config):
    """The sizes of an `OLMo3`: those of an `OLMo2Config`, and these.

    Args:
        local_layers: whether each block's attention has the window. The pattern repeats.
        sliding_window: there, a token sees only those fewer than this many before it.
        local_rotary: takes the place of `rotary` there.
    """

    local_layers: tuple[bool, ...] = (True, True, True, False)
    sliding_window: int | None = 4096
    local_rotary: nn.Rotary = dataclasses.field(default_factory=nn.Rotary)


class OLMo3(AbstractLanguageModel):
    """OLMo 2 with a sliding window in most of its blocks.

    Args:
        config: an `OLMo3Config`.
        key: for the initial values.
    """

    def __init__(self, config: OLMo3Config, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def norm(size: int = dim) -> nn.RMSNorm:
            return nn.RMSNorm(size, c.norm_eps)

        def block(is_local: bool, key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            attention = nn.Attention(
                dim,
                c.num_heads,
                c.num_kv_heads,
                c.head_size,
                causal=True,
                rotary=c.local_rotary if is_local else c.rotary,
                window=c.sliding_window if is_local else None,
                qk_norm=norm,
                qk_norm_across_heads=True,
                use_bias=c.attention_bias,
                **attention_options(c),
                key=k1,
            )
            feed_forward = nn.FeedForward(
                dim,
                c.intermediate_size,
                ACTIVATIONS[c.activation],
                gated=True,
                use_bias=False,
                **layer_options(c),
                key=k2,
            )
            return nn.Block(
                attention,
                feed_forward,
                None,
                None,
                after_attention=norm(),
                after_feed_forward=norm(),
                sequence_parallel=c.sequence_parallel,
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = stacked(repeated(c.local_layers, c.num_layers), block, c.remat, keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])
