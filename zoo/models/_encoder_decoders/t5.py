"""T5, and with it T5 1.1 and Flan-T5."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS, refuse_fused_attention
from zoo.models._encoder_decoders import encoder_decoder
from zoo.nn import call_part, in_range_where_masked, positions_for, split_key


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Config(encoder_decoder.EncoderDecoderConfig):
    """The sizes of a `T5`. The defaults are T5-small's, without dropout.

    Args:
        head_size: of each attention head.
        gated: whether the feed-forward layers are gated, as in Flan-T5.
        num_buckets: as in `zoo.nn.RelativeBias`.
        max_distance: likewise.
        norm_eps: is added to the norms' mean squares.
        tie_embeddings: whether the embedding's table also gives the logits.
        scale_features: whether the head's input is divided by the root of `hidden_size`.
        max_length: the longest text that the decoder takes; by default any.
    """

    activation: str = "relu"
    eos_id: int | tuple[int, ...] | None = 1
    head_size: int = 64
    gated: bool = False
    num_buckets: int = 32
    max_distance: int = 128
    norm_eps: float = 1e-6
    tie_embeddings: bool = True
    scale_features: bool = True
    max_length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_fused_attention(self)


def _blocks(c: T5Config, key: PRNGKeyArray, *, decoder: bool) -> nn.Stack:
    dim, sizes = c.hidden_size, (c.hidden_size, c.num_heads)
    options: dict[str, Any] = {
        "head_size": c.head_size,
        "scale": 1.0,
        "dropout": c.attention_dropout,
    }

    def block(key: PRNGKeyArray) -> nn.Block:
        k1, k2, k3 = jax.random.split(key, 3)
        feed_forward = nn.FeedForward(
            dim,
            c.intermediate_size,
            ACTIVATIONS[c.activation],
            gated=c.gated,
            dropout=c.feed_forward_dropout,
            use_bias=False,
            key=k2,
        )
        return nn.Block(
            nn.Attention(*sizes, causal=decoder, **options, key=k1),
            feed_forward,
            nn.RMSNorm(dim, c.norm_eps),
            nn.RMSNorm(dim, c.norm_eps),
            dropout=c.dropout,
            sequence_parallel=c.sequence_parallel,
            cross_attention=nn.CrossAttention(*sizes, **options, key=k3) if decoder else None,
            cross_attention_norm=nn.RMSNorm(dim, c.norm_eps) if decoder else None,
        )

    return nn.Stack(
        block, c.num_decoder_layers if decoder else c.num_layers, remat=c.remat, key=key
    )


def _with_range(x: Float[Array, "time dim"]) -> Float[Array, "time dim"]:
    """The residual stream outgrows float16."""
    return x.astype(jnp.float32) if x.dtype == jnp.float16 else x


class T5(encoder_decoder.AbstractEncoderDecoder):
    """An encoder-decoder of text, which knows positions by a bias on its attention scores.

    Args:
        config: a `T5Config`.
        key: for the initial values.
    """

    encoder: nn.Stack
    encoder_norm: nn.RMSNorm
    encoder_bias: nn.RelativeBias
    decoder_bias: nn.RelativeBias
    dropout: eqx.nn.Dropout
    # The outputs of these pass 65,504, which is float16's largest number.
    _too_narrow: ClassVar = {"float16": ["**.feed_forward.down.**"]}

    def __init__(self, config: T5Config, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 6)
        buckets = c.num_heads, c.num_buckets, c.max_distance
        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=1.0, key=keys[0])
        self.encoder = _blocks(c, keys[1], decoder=False)
        self.decoder = _blocks(c, keys[2], decoder=True)
        self.encoder_norm, self.decoder_norm = (nn.RMSNorm(dim, c.norm_eps) for _ in range(2))
        self.encoder_bias = nn.RelativeBias(*buckets, key=keys[3])
        self.decoder_bias = nn.RelativeBias(*buckets, causal=True, key=keys[4])
        self.head = None if c.tie_embeddings else nn.OutputHead(dim, c.vocab_size, key=keys[5])
        self.dropout, self.config = eqx.nn.Dropout(c.dropout), config

    def encode(
        self, inputs: Array, mask: Array | None = None, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "keys dim"]:
        places, keys = positions_for(inputs, None, None, None, None), split_key(key, 3)
        x = call_part(self.embedding, in_range_where_masked(inputs, mask, self.config.vocab_size))
        x, bias = self.dropout(_with_range(x), key=keys[0]), self.encoder_bias(places, places)
        x = self.encoder(x, mask=mask, score_bias=bias, key=keys[1])
        return self.dropout(call_part(self.encoder_norm, x), key=keys[2])

    def embed_rows(
        self, rows: Array, positions: Array, *, key: PRNGKeyArray | None = None
    ) -> Array:
        return self.dropout(_with_range(rows), key=key)

    def _dropped(self, features: Array, key: PRNGKeyArray | None) -> Array:
        return self.dropout(features, key=key)

    def score_bias(self, queries: Array, keys: Array) -> Array:
        return self.decoder_bias(queries, keys)

    def read_out(self, features: Array) -> Array:
        scale = self.config.hidden_size**-0.5 if self.config.scale_features else 1
        return super().read_out(features * scale)
