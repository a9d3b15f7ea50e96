"""T5, and with it T5 1.1 and Flan-T5."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo.models import _hugging_face as hf
from zoo.models._config import ACTIVATIONS, refuse_fused_attention
from zoo.models._encoder_decoders import encoder_decoder
from zoo.models._family import Family, StoredWeight
from zoo.models._layering import Names
from zoo.nn._keys import split_key
from zoo.nn._parts import call_part
from zoo.nn._positions import in_range_where_masked, positions_for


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
        x, bias = self.dropout(x, key=keys[0]), self.encoder_bias(places, places)
        x = self.encoder(x, mask=mask, score_bias=bias, key=keys[1])
        return self.dropout(call_part(self.encoder_norm, x), key=keys[2])

    def embed_rows(
        self, rows: Array, positions: Array, *, key: PRNGKeyArray | None = None
    ) -> Array:
        return self.dropout(rows, key=key)

    def score_bias(self, queries: Array, keys: Array) -> Array:
        return self.decoder_bias(queries, keys)

    def read_out(self, features: Array) -> Array:
        scale = self.config.hidden_size**-0.5 if self.config.scale_features else 1
        return super().read_out(features * scale)


_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "d_model",
    "num_layers": "num_layers",
    "num_decoder_layers": "num_decoder_layers",
    "num_heads": "num_heads",
    "head_size": "d_kv",
    "intermediate_size": "d_ff",
    "num_buckets": "relative_attention_num_buckets",
    "max_distance": "relative_attention_max_distance",
    "norm_eps": "layer_norm_epsilon",
    "start_id": "decoder_start_token_id",
    "eos_id": "eos_token_id",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> T5Config:
    hf.architecture(stored, "T5ForConditionalGeneration", "T5WithLMHeadModel")
    given = {
        key: value for key, value in stored.items() if value is not None or key == "eos_token_id"
    }
    given.setdefault("num_decoder_layers", given.get("num_layers", 6))
    kind = given.get("feed_forward_proj", "relu")
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    # transformers 5 ties whatever it is told, unless the checkpoint has a head of its own.
    told_to_tie = given.get("tie_word_embeddings", True)
    scaled = given.get("scale_decoder_outputs", told_to_tie)
    has_head = tensors is None or "lm_head.weight" in tensors
    dropouts = ("dropout", "attention_dropout", "feed_forward_dropout")
    return T5Config(
        **hf.read_keys(given, _KEYS),
        **dict.fromkeys(dropouts, given.get("dropout_rate", 0.1)),
        activation=given.get("dense_act_fn", activation),
        gated=given.get("is_gated_act", kind.startswith("gated-")),
        tie_embeddings=(told_to_tie and scaled) or not has_head,
        scale_features=scaled,
    )


def _write(c: T5Config) -> dict[str, Any]:
    gated = "gated-gelu" if c.activation == "gelu_new" else f"gated-{c.activation}"
    return {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        **hf.write_keys(c, _KEYS),
        "dropout_rate": c.dropout,
        "feed_forward_proj": gated if c.gated else c.activation,
        "dense_act_fn": c.activation,
        "is_gated_act": c.gated,
        "tie_word_embeddings": c.tie_embeddings,
        "scale_decoder_outputs": c.scale_features,
    }


def _names(c: T5Config) -> Names:
    def attention(ours: str, layer: int, theirs: str) -> dict[str, str]:
        parts = ("query", "key", "value", "output")
        names = {f"{ours}.{part}": f"{layer}.{theirs}.{part[0]}" for part in parts}
        return names | {f"{ours}_norm": f"{layer}.layer_norm"}

    def feed_forward(layer: int) -> dict[str, str]:
        parts = {"gate": "wi_0", "up": "wi_1" if c.gated else "wi", "down": "wo"}
        names = {f"feed_forward.{ours}": f"{layer}.DenseReluDense.{x}" for ours, x in parts.items()}
        return names | {"feed_forward_norm": f"{layer}.layer_norm"}

    own = attention("attention", 0, "SelfAttention")
    cross = attention("cross_attention", 1, "EncDecAttention")
    names: dict[str, str | StoredWeight] = {"embedding": "shared", "head": "lm_head"}
    for side, block in (
        ("encoder", own | feed_forward(1)),
        ("decoder", own | cross | feed_forward(2)),
    ):
        names |= hf.in_blocks(side + ".block.{}.layer.", block, side)
        names[f"{side}_norm"] = f"{side}.final_layer_norm"
        names[f"{side}_bias"] = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
    return names


_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")

FAMILY = Family(
    model=T5,
    model_types=("t5",),
    read_config=_read,
    write_config=_write,
    names=_names,
    kind="seq2seq",
    example=lambda n: T5Config(
        **encoder_decoder.example_sizes(n), head_size=3, num_buckets=8, max_distance=10
    ),
    tied=dict.fromkeys(_COPIES, "shared.weight"),
    ignored=r".*EncDecAttention\.relative_attention_bias\.weight",  # which nothing reads
    other_settings="n_positions|initializer_factor|classifier_dropout",
    checkpoints={"t5": "google/flan-t5-small"},
)
