"""The text model of Gemma 3."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from zoo import nn
from zoo.models._decoders.gemma2 import Gemma2Config
from zoo.models._decoders.parts import causal_attention, gated_feed_forward
from zoo.models._layering import repeated, stacked
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma3Config(Gemma2Config):
    """The sizes of a `Gemma3`: those of a `Gemma2Config`, by default without caps, and this.

    Args:
        local_rotary: takes the place of `rotary` in the local layers.
    """

    rotary: nn.Rotary = dataclasses.field(default_factory=lambda: nn.Rotary(1e6))
    local_rotary: nn.Rotary = dataclasses.field(default_factory=nn.Rotary)
    local_layers: tuple[bool, ...] = (True, True, True, True, True, False)
    score_cap: float | None = None
    logit_cap: float | None = None


class Gemma3(AbstractLanguageModel):
    """Gemma 2 with norms on queries and keys, and other rotations in its local layers.

    Args:
        config: a `Gemma3Config`.
        key: for the initial values.
    """

    def __init__(self, config: Gemma3Config, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def norm(size: int = dim) -> nn.RMSNorm:
            return nn.RMSNorm(size, c.norm_eps, zero_centred=True)

        def block(is_local: bool, key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            attention = causal_attention(
                c,
                rotary=c.local_rotary if is_local else c.rotary,
                window=c.sliding_window if is_local else None,
                qk_norm=norm,
                scale=c.query_scalar**-0.5,
                soft_cap=c.score_cap,
                use_bias=c.attention_bias,
                key=k1,
            )
            feed_forward = gated_feed_forward(c, c.intermediate_size, key=k2)
            return nn.Block(
                attention,
                feed_forward,
                norm(),
                norm(),
                after_attention=norm(),
                after_feed_forward=norm(),
                sequence_parallel=c.sequence_parallel,
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = stacked(repeated(c.local_layers, c.num_layers), block, c.remat, keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])

    def embed_rows(
        self, rows: Array, positions: Array, *, key: PRNGKeyArray | None = None
    ) -> Array:
        return rows * jnp.asarray(self.config.hidden_size**0.5, rows.dtype)

    @property
    def _logit_cap(self) -> float | None:
        return self.config.logit_cap
