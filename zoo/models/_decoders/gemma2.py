"""Gemma 2."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from zoo import nn
from zoo.models._decoders.config import GroupedConfig
from zoo.models._decoders.parts import causal_attention, gated_feed_forward
from zoo.models._layering import repeated, stacked
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma2Config(GroupedConfig):
    """The sizes of a `Gemma2`.

    Args:
        sliding_window: in a local layer, a token sees only those fewer than this many before it.
        local_layers: which layers are local, as a pattern that repeats.
        query_scalar: scores are divided by its square root.
        score_cap: the soft cap of attention scores.
        logit_cap: that of the logits.
        attention_bias: whether the attention's projections have biases.
    """

    activation: str = "gelu_pytorch_tanh"
    tie_embeddings: bool = True
    sliding_window: int | None = 4096
    local_layers: tuple[bool, ...] = (True, False)
    query_scalar: float = 256
    score_cap: float | None = 50.0
    logit_cap: float | None = 30.0
    attention_bias: bool = False


class Gemma2(AbstractLanguageModel):
    """A causal language model whose local and global layers take turns, with soft caps.

    Args:
        config: a `Gemma2Config`.
        key: for the initial values.
    """

    def __init__(self, config: Gemma2Config, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def norm(size: int = dim) -> nn.RMSNorm:
            return nn.RMSNorm(size, c.norm_eps, zero_centred=True)

        def block(is_local: bool, key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            attention = causal_attention(
                c,
                rotary=c.rotary,
                window=c.sliding_window if is_local else None,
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
