"""BART."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo._kernels import add_bias
from zoo._sharding import statistic_field
from zoo.models._encoder_decoders import bart_blocks, encoder_decoder
from zoo.nn import (
    add_rows,
    call_part,
    in_range_where_masked,
    positions_for,
    scaled_normal,
    split_key,
)

_OFFSET = 2  # the first rows of a table of positions are not used


@dataclasses.dataclass(frozen=True, kw_only=True)
class BARTConfig(bart_blocks.BlocksConfig):
    """The sizes of a `BART`. The defaults are BART-large's, without dropout.

    Args:
        scale_embedding: whether the embedding's rows are multiplied by the root of `hidden_size`.
    """

    vocab_size: int = 50265
    hidden_size: int = 1024
    num_layers: int = 12
    num_decoder_layers: int = 12
    num_heads: int = 16
    intermediate_size: int = 4096
    start_id: int = 2
    eos_id: int | tuple[int, ...] | None = 2
    pad_id: int | None = 1
    scale_embedding: bool = False


class BART(encoder_decoder.AbstractEncoderDecoder):
    """An encoder-decoder of text, with learned positions and a norm after each residual sum.

    Args:
        config: a `BARTConfig`.
        key: for the initial values.
    """

    encoder: nn.Stack
    encoder_positions: Float[Array, "positions dim"]
    decoder_positions: Float[Array, "positions dim"]
    encoder_input_norm: nn.LayerNorm
    decoder_input_norm: nn.LayerNorm
    logit_bias: Float[Array, " vocab_size"] = statistic_field()  # which is not trained
    dropout: eqx.nn.Dropout

    def __init__(self, config: BARTConfig, *, key: PRNGKeyArray):
        c, dim, std, keys = config, config.hidden_size, config.init_std, jax.random.split(key, 5)
        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=std, key=keys[0])
        self.encoder = bart_blocks.blocks(c, keys[1], decoder=False, post_norm=True, key_bias=True)
        self.decoder = bart_blocks.blocks(c, keys[2], decoder=True, post_norm=True, key_bias=True)
        self.encoder_positions = scaled_normal(keys[3], (_OFFSET + c.max_length, dim), std)
        self.decoder_positions = scaled_normal(keys[4], (_OFFSET + c.max_length, dim), std)
        self.encoder_input_norm, self.decoder_input_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.decoder_norm, self.head, self.logit_bias = None, None, jnp.zeros(c.vocab_size)
        self.dropout, self.config = eqx.nn.Dropout(c.dropout), config

    def encode(
        self, inputs: Array, mask: Array | None = None, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "keys dim"]:
        positions = positions_for(inputs, mask, None, None, self.config.max_length)
        rows = call_part(
            self.embedding, in_range_where_masked(inputs, mask, self.config.vocab_size)
        )
        x = add_rows(self._scaled(rows), self.encoder_positions, _OFFSET + positions)
        keys = split_key(key, 2)
        x = self.dropout(call_part(self.encoder_input_norm, x), key=keys[0])
        return self.encoder(x, mask=mask, key=keys[1])

    def embed_rows(
        self, rows: Array, positions: Array, *, key: PRNGKeyArray | None = None
    ) -> Array:
        x = add_rows(self._scaled(rows), self.decoder_positions, _OFFSET + positions)
        return self.dropout(call_part(self.decoder_input_norm, x), key=key)

    def read_out(self, features: Array) -> Array:
        return add_bias(super().read_out(features), self.logit_bias)

    def _scaled(self, rows: Array) -> Array:
        return rows * self.config.hidden_size**0.5 if self.config.scale_embedding else rows
