"""The blocks that BART and Whisper share."""

import dataclasses
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS
from zoo.models._encoder_decoders import encoder_decoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlocksConfig(encoder_decoder.EncoderDecoderConfig):
    """What both configs have.

    Args:
        num_decoder_heads: the decoder's, if not `num_heads`.
        decoder_intermediate_size: the decoder's, if not `intermediate_size`.
        max_length: the number of positions of a text.
        pad_id: the token that transformers pads with.
        init_std: of the normal distribution that weights are drawn from.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
    """

    num_decoder_heads: int | None = None
    decoder_intermediate_size: int | None = None
    max_length: int = 1024
    pad_id: int | None = None
    init_std: float = 0.02
    split_bias: bool = False


def blocks(
    c: BlocksConfig, key: PRNGKeyArray, *, decoder: bool, post_norm: bool, key_bias: bool
) -> nn.Stack:
    dim, depth, heads, hidden = c.hidden_size, c.num_layers, c.num_heads, c.intermediate_size
    if decoder:
        depth, heads = c.num_decoder_layers, c.num_decoder_heads or heads
        hidden = c.decoder_intermediate_size or hidden
    common: dict[str, Any] = {"init_std": c.init_std, "split_bias": c.split_bias}
    options: dict[str, Any] = common | {
        "use_bias": True,
        "key_bias": key_bias,
        "dropout": c.attention_dropout,
    }

    def block(key: PRNGKeyArray) -> nn.Block:
        (k1, k2, k3), activation = jax.random.split(key, 3), ACTIVATIONS[c.activation]
        return nn.Block(
            nn.Attention(
                dim, heads, causal=decoder, implementation=c.implementation, **options, key=k1
            ),
            nn.FeedForward(
                dim, hidden, activation, dropout=c.feed_forward_dropout, **common, key=k2
            ),
            nn.LayerNorm(dim),
            nn.LayerNorm(dim),
            post_norm=post_norm,
            dropout=c.dropout,
            sequence_parallel=c.sequence_parallel,
            cross_attention=nn.CrossAttention(dim, heads, **options, key=k3) if decoder else None,
            cross_attention_norm=nn.LayerNorm(dim) if decoder else None,
        )

    return nn.Stack(block, depth, remat=c.remat, key=key)
