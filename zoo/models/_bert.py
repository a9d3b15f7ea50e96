"""BERT, as an encoder or a sequence classifier."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo import nn
from zoo._sharding.constraints import gathered
from zoo.models import _encoder
from zoo.models import _family as hf
from zoo.models._decoder import look_up, positions_for
from zoo.nn._keys import split_key
from zoo.nn._linear import scaled_normal


@dataclasses.dataclass(frozen=True, kw_only=True)
class BERTConfig(_encoder.EncoderConfig):
    """With `num_classes` it is a classifier. An encoder has a `pooler` only to keep its weights."""

    vocab_size: int = 30522
    max_length: int = 512
    num_token_types: int = 2
    num_classes: int | None = None
    pooler: bool = True


class BERT(eqx.Module):
    """A bidirectional text encoder, or a classifier of sequences."""

    embedding: nn.Embedding
    position_embedding: Float[Array, "max_length dim"]
    type_embedding: Float[Array, "types dim"]
    norm: nn.LayerNorm
    dropout: eqx.nn.Dropout
    blocks: nn.Stack
    pooler: nn.Linear | None
    head: nn.Linear | None
    config: BERTConfig = eqx.field(static=True)

    def __init__(self, config: BERTConfig, *, key: PRNGKeyArray):
        c, dim, std, keys = config, config.hidden_size, config.init_std, jax.random.split(key, 6)
        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=std, key=keys[0])
        self.position_embedding = scaled_normal(keys[1], (c.max_length, dim), std)
        self.type_embedding = scaled_normal(keys[2], (c.num_token_types, dim), std)
        self.norm, self.dropout = nn.LayerNorm(dim, c.norm_eps), eqx.nn.Dropout(c.dropout)
        self.blocks = _encoder.blocks(c, post_norm=True, qkv_bias=True, key=keys[3])
        pooled = c.pooler or c.num_classes
        self.pooler = nn.Linear(dim, dim, init_std=std, key=keys[4]) if pooled else None
        self.head = (
            nn.Linear(dim, c.num_classes, init_std=std, key=keys[5]) if c.num_classes else None
        )
        self.config = config

    def features(
        self,
        tokens: Int[Array, " time"],
        mask: Bool[Array, " time"] | None = None,
        positions: Int[Array, " time"] | None = None,
        segment_ids: Int[Array, " time"] | None = None,
        *,
        token_types: Int[Array, " time"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time dim"]:
        """The last hidden states. `segment_ids` packs sequences; `token_types` marks pairs."""
        positions = positions_for(tokens, mask, positions, segment_ids, self.config.max_length)
        types = jnp.zeros_like(positions) if token_types is None else token_types
        x = self.embedding(tokens) + look_up(gathered(self.type_embedding), types)
        x, keys = x + look_up(gathered(self.position_embedding), positions), split_key(key, 2)
        x = self.dropout(self.norm(x), key=keys[0])
        return self.blocks(x, mask=mask, segment_ids=segment_ids, key=keys[1])

    def __call__(
        self,
        tokens: Int[Array, " time"],
        mask: Bool[Array, " time"] | None = None,
        positions: Int[Array, " time"] | None = None,
        segment_ids: Int[Array, " time"] | None = None,
        *,
        token_types: Int[Array, " time"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, " classes"] | Float[Array, "time dim"]:
        """A classifier's logits, from the first unmasked token; an encoder's `features`."""
        keys = split_key(key, 2)
        x = self.features(
            tokens, mask, positions, segment_ids, token_types=token_types, key=keys[0]
        )
        if self.head is None or self.pooler is None:
            return x
        first = jnp.arange(len(x)) == (0 if mask is None else jnp.argmax(mask))
        pooled = jnp.tanh(self.pooler(jnp.where(first[:, None], x, 0).sum(0)))
        return self.head(self.dropout(pooled, key=keys[1]))


_KEYS = {
    **_encoder.KEYS,
    "vocab_size": "vocab_size",
    "max_length": "max_position_embeddings",
    "num_token_types": "type_vocab_size",
}
_CLASSIFIER = "BertForSequenceClassification"


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> BERTConfig:
    kind = hf.architecture(
        stored, "BertModel", _CLASSIFIER, "BertForMaskedLM", "BertForPreTraining"
    )
    hf.require(stored, position_embedding_type=("absolute",), is_decoder=(False,))
    pooler = tensors is None or any(name.startswith("pooler.") for name in tensors)
    labels = hf.read_labels(stored, kind == _CLASSIFIER)
    return BERTConfig(**hf.read_keys(stored, _KEYS), **labels, pooler=pooler)


def _write(config: BERTConfig) -> dict[str, Any]:
    return {
        "model_type": "bert",
        "architectures": [_CLASSIFIER if config.num_classes else "BertModel"],
        "attention_probs_dropout_prob": 0.0,
        **hf.write_keys(config, _KEYS),
        **hf.write_labels(config),
    }


def _names(config: BERTConfig) -> dict[str, str | hf.Tensor]:
    base = "bert." if config.num_classes else ""
    block = {
        **_encoder.NAMES,
        **{f"attention.{name}": f"attention.self.{name}" for name in ("query", "key", "value")},
        "attention_norm": "attention.output.LayerNorm",
        "feed_forward_norm": "output.LayerNorm",
    }
    return {
        "embedding": base + "embeddings.word_embeddings",
        "position_embedding": base + "embeddings.position_embeddings.weight",
        "type_embedding": base + "embeddings.token_type_embeddings.weight",
        "norm": base + "embeddings.LayerNorm",
        **hf.in_blocks(base + "encoder.layer.{}.", block),
        "pooler": base + "pooler.dense",
        "head": "classifier",
    }


FAMILY = hf.Family(
    BERT,
    ("bert",),
    _read,
    _write,
    _names,
    prefix="bert.",
    ignored=r"embeddings\.position_ids",
    dropped=r"cls\.(predictions|seq_relationship)\..*",
)
