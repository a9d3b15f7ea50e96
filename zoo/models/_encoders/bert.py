"""BERT, and the shape of its relatives."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS, attention_options, layer_options
from zoo.models._encoders import encoder
from zoo.nn import (
    add_rows,
    call_part,
    in_range_where_masked,
    positions_for,
    scaled_normal,
    split_key,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BERTConfig(encoder.TextEncoderConfig):
    """The sizes of a `BERT`. The defaults are BERT-base's, without dropout.

    Args:
        num_token_types: the number of token types, which mark the texts of a pair.
        pooler: whether a model that is no classifier keeps the pooler's weights.
    """

    num_token_types: int = 2
    pooler: bool = True


class AbstractBERT(encoder.AbstractTextEncoder):
    """Learned positions, and a norm after each residual sum."""

    embedding: nn.Embedding
    position_embedding: Float[Array, "positions dim"]
    type_embedding: Float[Array, "types dim"] | None
    norm: nn.LayerNorm
    dropout: eqx.nn.Dropout
    blocks: nn.Stack
    pooler: nn.Linear | None
    head: nn.Linear | None
    config: Any = eqx.field(static=True)

    def _build(
        self,
        c: Any,
        key: PRNGKeyArray,
        *,
        positions: int,
        types: int | None,
        pooler: bool,
        attention_output_dropout: float | None = None,
    ) -> None:
        """`pooler` is whether it has one even without a head."""
        dim, std, keys = c.hidden_size, c.init_std, jax.random.split(key, 6)

        def block(key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            return nn.Block(
                nn.Attention(dim, c.num_heads, use_bias=True, **attention_options(c), key=k1),
                nn.FeedForward(
                    dim, c.intermediate_size, ACTIVATIONS[c.activation], **layer_options(c), key=k2
                ),
                nn.LayerNorm(dim, c.norm_eps),
                nn.LayerNorm(dim, c.norm_eps),
                post_norm=True,
                dropout=c.dropout,
                attention_output_dropout=attention_output_dropout,
                sequence_parallel=c.sequence_parallel,
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=std, key=keys[0])
        self.position_embedding = scaled_normal(keys[1], (positions, dim), std)
        self.type_embedding = None if types is None else scaled_normal(keys[2], (types, dim), std)
        self.norm, self.dropout = nn.LayerNorm(dim, c.norm_eps), eqx.nn.Dropout(c.dropout)
        self.blocks = nn.Stack(block, c.num_layers, remat=c.remat, key=keys[3])
        pooled = encoder.pools(c) or (pooler and c.num_classes is None)
        self.pooler = nn.Linear(dim, dim, init_std=std, key=keys[4]) if pooled else None
        self.head = (
            nn.Linear(dim, c.num_classes, init_std=std, key=keys[5]) if c.num_classes else None
        )
        self.config = c

    def _encode(
        self, tokens: Array, mask: Any, positions: Any, segment_ids: Any, types: Any, key: Any
    ) -> Float[Array, "time dim"]:
        rows = self._position_rows(tokens, mask, positions, segment_ids)
        x = call_part(self.embedding, in_range_where_masked(tokens, mask, self.config.vocab_size))
        if self.type_embedding is not None:
            types = jnp.zeros_like(rows) if types is None else types
            types = in_range_where_masked(types, mask, len(self.type_embedding))
            x = add_rows(x, self.type_embedding, types)
        x, keys = add_rows(x, self.position_embedding, rows), split_key(key, 2)
        x = self.dropout(call_part(self.norm, x), key=keys[0])
        return self.blocks(
            x, mask=mask, segment_ids=segment_ids, **self._block_options(len(x)), key=keys[1]
        )

    def _position_rows(self, tokens: Array, mask: Any, positions: Any, segment_ids: Any) -> Array:
        return positions_for(tokens, mask, positions, segment_ids, self.config.max_length)

    def _block_options(self, time: int) -> dict[str, Any]:
        return {}

    def _for_head(self, x: Float[Array, "time dim"], mask: Any, key: Any) -> Array:
        return x if self.pooler is None else self._pool(encoder.first_token(x, mask), key)

    def _pool(self, first: Float[Array, " dim"], key: Any) -> Float[Array, " dim"]:
        return jnp.tanh(call_part(self.pooler, first))


class BERT(AbstractBERT):
    """A bidirectional text encoder, or a classifier of sequences or of tokens.

    Args:
        config: a `BERTConfig`.
        key: for the initial values.
    """

    def __init__(self, config: BERTConfig, *, key: PRNGKeyArray):
        c = config
        self._build(c, key, positions=c.max_length, types=c.num_token_types, pooler=c.pooler)
