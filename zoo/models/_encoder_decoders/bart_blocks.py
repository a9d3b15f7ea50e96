"""The blocks that BART and Whisper share, and their form in a checkpoint."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models import _hugging_face as hf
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


KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "d_model",
    "num_layers": "encoder_layers",
    "num_decoder_layers": "decoder_layers",
    "num_heads": "encoder_attention_heads",
    "num_decoder_heads": "decoder_attention_heads",
    "intermediate_size": "encoder_ffn_dim",
    "decoder_intermediate_size": "decoder_ffn_dim",
    "activation": "activation_function",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "feed_forward_dropout": "activation_dropout",
    "init_std": "init_std",
    "start_id": "decoder_start_token_id",
    "eos_id": "eos_token_id",
    "pad_id": "pad_token_id",
}
OTHER_SETTINGS = "(encoder|decoder)_layerdrop|num_hidden_layers"


def read(stored: Mapping[str, Any], name: str, keys: Mapping[str, str]) -> dict[str, Any]:
    hf.architecture(stored, f"{name}ForConditionalGeneration", f"{name}Model")
    hf.require(stored, encoder_layerdrop=(0,), decoder_layerdrop=(0,))
    return hf.read_keys(stored, keys)


def write(c: BlocksConfig, name: str, keys: Mapping[str, str]) -> dict[str, Any]:
    return {
        "model_type": name.lower(),
        "architectures": [f"{name}ForConditionalGeneration"],
        **hf.write_keys(c, keys),
        "decoder_attention_heads": c.num_decoder_heads or c.num_heads,
        "decoder_ffn_dim": c.decoder_intermediate_size or c.intermediate_size,
    }


def _attention_names(ours: str, theirs: str) -> dict[str, str]:
    names = {f"{ours}.{part}": f"{theirs}.{part[0]}_proj" for part in ("query", "key", "value")}
    return names | {f"{ours}.output": f"{theirs}.out_proj", f"{ours}_norm": f"{theirs}_layer_norm"}


_IN_BLOCK = {
    **_attention_names("attention", "self_attn"),
    **_attention_names("cross_attention", "encoder_attn"),
    "feed_forward.up": "fc1",
    "feed_forward.down": "fc2",
    "feed_forward_norm": "final_layer_norm",
}
NAMES = {
    "encoder_positions": "model.encoder.embed_positions.weight",
    "decoder_positions": "model.decoder.embed_positions.weight",
    **hf.in_blocks("model.encoder.layers.{}.", _IN_BLOCK, "encoder"),
    **hf.in_blocks("model.decoder.layers.{}.", _IN_BLOCK, "decoder"),
}
