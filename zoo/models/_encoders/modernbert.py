"""ModernBERT."""

import dataclasses
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo._base import UsageError
from zoo._kernels import widened
from zoo.models._config import ACTIVATIONS, attention_options, layer_options
from zoo.models._encoders import encoder
from zoo.models._layering import repeated, stacked
from zoo.nn import call_part, in_range_where_masked, positions_for, split_key


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModernBERTConfig(encoder.TextEncoderConfig):
    """The sizes of a `ModernBERT`. The defaults are the base model's.

    Args:
        dropout: of the embeddings.
        feed_forward_dropout: of the feed-forward layers' hidden features.
        reach: in a local layer, a token sees this many on each side.
        local_layers: which layers are local, as a pattern that repeats.
        rotary: the rotary embedding of positions in the global layers.
        local_rotary: that in the local ones.
        norm_bias: whether the norms have biases.
        attention_bias: whether the attention's projections do.
        feed_forward_bias: whether the feed-forward layers do.
        pooler_bias: whether the layer before the head does.
        pooler_activation: follows that layer.
        pooling: a sequence's classes come from its first token, "cls", or its tokens' "mean".
        pad_id: the token that transformers pads with.
    """

    vocab_size: int = 50368
    max_length: int = 8192
    num_layers: int = 22
    intermediate_size: int = 1152
    norm_eps: float = 1e-5
    head_dropout: float | None = 0.0
    feed_forward_dropout: float = 0.0
    reach: int = 64
    local_layers: tuple[bool, ...] = (False, True, True)
    rotary: nn.Rotary = dataclasses.field(default_factory=lambda: nn.Rotary(160_000.0))
    local_rotary: nn.Rotary = dataclasses.field(default_factory=nn.Rotary)
    norm_bias: bool = False
    attention_bias: bool = False
    feed_forward_bias: bool = False
    pooler_bias: bool = False
    pooler_activation: str = "gelu"
    pooling: Literal["cls", "mean"] = "cls"
    pad_id: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pooling not in ("cls", "mean"):
            raise UsageError(f'pooling is {self.pooling!r}; use "cls" or "mean".')


class ModernBERT(encoder.AbstractTextEncoder):
    """A text encoder with rotary positions, local and global layers, and gated feed-forward ones.

    Args:
        config: a `ModernBERTConfig`.
        key: for the initial values.
    """

    embedding: nn.Embedding
    embedding_norm: nn.LayerNorm
    dropout: eqx.nn.Dropout
    blocks: nn.Stack | nn.Series
    norm: nn.LayerNorm
    pooler: nn.Linear | None
    pooler_norm: nn.LayerNorm | None
    head: nn.Linear | None
    config: ModernBERTConfig = eqx.field(static=True)

    def __init__(self, config: ModernBERTConfig, *, key: PRNGKeyArray):
        c, dim, std, keys = config, config.hidden_size, config.init_std, jax.random.split(key, 4)

        def norm() -> nn.LayerNorm:
            return nn.LayerNorm(dim, c.norm_eps, c.norm_bias)

        def block(kind: tuple[bool, bool], key: PRNGKeyArray) -> nn.Block:
            (first, local), (k1, k2) = kind, jax.random.split(key)
            attention = nn.Attention(
                dim,
                c.num_heads,
                window=c.reach + 1 if local else None,
                rotary=c.local_rotary if local else c.rotary,
                use_bias=c.attention_bias,
                **attention_options(c),
                key=k1,
            )
            feed_forward = nn.FeedForward(
                dim,
                c.intermediate_size,
                ACTIVATIONS[c.activation],
                gated=True,
                use_bias=c.feed_forward_bias,
                dropout=c.feed_forward_dropout,
                **layer_options(c),
                key=k2,
            )
            norms = None if first else norm(), norm()  # the first has the embedding's
            return nn.Block(
                attention,
                feed_forward,
                *norms,
                attention_output_dropout=c.attention_dropout,
                sequence_parallel=c.sequence_parallel,
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=std, key=keys[0])
        self.embedding_norm, self.dropout, self.norm = norm(), eqx.nn.Dropout(c.dropout), norm()
        self.blocks = stacked(layer_kinds(c), block, c.remat, keys[1])
        self.pooler, self.pooler_norm, self.head, self.config = None, None, None, config
        if c.num_classes:
            self.pooler = nn.Linear(dim, dim, c.pooler_bias, init_std=std, key=keys[2])
            self.pooler_norm = norm()
            self.head = nn.Linear(dim, c.num_classes, init_std=dim**-0.5, key=keys[3])

    def _encode(
        self, tokens: Array, mask: Any, positions: Any, segment_ids: Any, types: Any, key: Any
    ) -> Float[Array, "time dim"]:
        positions, keys = (
            positions_for(tokens, mask, positions, segment_ids, None),
            split_key(key, 2),
        )
        x = call_part(self.embedding, in_range_where_masked(tokens, mask, self.config.vocab_size))
        x = self.dropout(call_part(self.embedding_norm, x), key=keys[0])
        x = self.blocks(x, mask=mask, positions=positions, segment_ids=segment_ids, key=keys[1])
        return call_part(self.norm, x)

    def _for_head(self, x: Float[Array, "time dim"], mask: Any, key: Any) -> Array:
        if encoder.pools(self.config) and self.config.pooling == "cls":
            x = encoder.first_token(x, mask)
        elif encoder.pools(self.config):
            real = jnp.ones(len(x), bool) if mask is None else mask.astype(bool)
            total = jnp.where(real[:, None], widened(x), 0).sum(0)
            x = (total / jnp.maximum(real.sum(), 1)).astype(x.dtype)
        activation = ACTIVATIONS[self.config.pooler_activation]
        return call_part(self.pooler_norm, activation(call_part(self.pooler, x)))


def layer_kinds(c: ModernBERTConfig) -> list[tuple[bool, bool]]:
    """Whether each layer is the first, and whether it is local."""
    return [(i == 0, local) for i, local in enumerate(repeated(c.local_layers, c.num_layers))]
