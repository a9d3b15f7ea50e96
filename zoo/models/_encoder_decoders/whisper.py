"""Whisper."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo._base import UsageError
from zoo._kernels import add_shared
from zoo._sharding import COLUMN, ROW, statistic_field
from zoo.models._config import exact_gelu
from zoo.models._encoder_decoders import bart_blocks, encoder_decoder
from zoo.nn import add_rows, call_part, scaled_normal, split_key


@dataclasses.dataclass(frozen=True, kw_only=True)
class WhisperConfig(bart_blocks.BlocksConfig):
    """The sizes of a `Whisper`. The defaults are those of the tiny one.

    Args:
        num_mels: the number of a spectrogram's frequency bands.
        num_frames: its length, which is even.
        tie_embeddings: whether the embedding's table also gives the logits.
    """

    vocab_size: int = 51865
    hidden_size: int = 384
    num_layers: int = 4
    num_decoder_layers: int = 4
    num_heads: int = 6
    intermediate_size: int = 1536
    max_length: int = 448
    start_id: int = 50257
    num_mels: int = 80
    num_frames: int = 3000
    tie_embeddings: bool = True


class Whisper(encoder_decoder.AbstractEncoderDecoder):
    """An encoder-decoder from a log-mel spectrogram of shape `(mels, frames)` to its text.

    Args:
        config: a `WhisperConfig`.
        key: for the initial values.
    """

    convolutions: tuple[nn.Conv1d, nn.Conv1d]
    encoder: nn.Stack
    encoder_norm: nn.LayerNorm
    encoder_positions: Float[Array, "frames dim"] = statistic_field()  # which are not trained
    decoder_positions: Float[Array, "max_length dim"]
    dropout: eqx.nn.Dropout

    def __init__(self, config: WhisperConfig, *, key: PRNGKeyArray):
        c, dim, std, keys = config, config.hidden_size, config.init_std, jax.random.split(key, 7)
        self.convolutions = (
            nn.Conv1d(c.num_mels, dim, 3, 1, 1, split=COLUMN, split_bias=c.split_bias, key=keys[0]),
            nn.Conv1d(dim, dim, 3, 2, 1, split=ROW, key=keys[1]),
        )
        self.encoder = bart_blocks.blocks(
            c, keys[2], decoder=False, post_norm=False, key_bias=False
        )
        self.decoder = bart_blocks.blocks(c, keys[3], decoder=True, post_norm=False, key_bias=False)
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.encoder_positions = _sinusoids(c.num_frames // 2, dim)
        self.decoder_positions = scaled_normal(keys[4], (c.max_length, dim), std)
        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=std, key=keys[5])
        self.head = None if c.tie_embeddings else nn.OutputHead(dim, c.vocab_size, key=keys[6])
        self.dropout, self.config = eqx.nn.Dropout(c.dropout), config

    def encode(
        self, inputs: Array, mask: Array | None = None, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "keys dim"]:
        shape = self.config.num_mels, self.config.num_frames
        if inputs.shape != shape or mask is not None:
            raise UsageError(
                f"This Whisper takes one spectrogram of shape {shape}, with no mask, but got "
                f"{inputs.shape}. Pad the sound with silence, and map batches with zoo.batched."
            )
        x, keys = inputs, split_key(key, 2)
        for convolution in self.convolutions:
            x = exact_gelu(convolution(x))
        x = self.dropout(add_shared(x.T, self.encoder_positions).astype(x.dtype), key=keys[0])
        return call_part(self.encoder_norm, self.encoder(x, key=keys[1]))

    def embed_rows(
        self, rows: Array, positions: Array, *, key: PRNGKeyArray | None = None
    ) -> Array:
        return self.dropout(add_rows(rows, self.decoder_positions, positions), key=key)


def _sinusoids(length: int, dim: int) -> Float[Array, "length dim"]:
    angles = jnp.outer(jnp.arange(length), 10_000 ** -jnp.linspace(0, 1, dim // 2))
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)
