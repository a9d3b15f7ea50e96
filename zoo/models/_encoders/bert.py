"""BERT, and the shape of its relatives."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo.models import _hugging_face as hf
from zoo.models import _transformer
from zoo.models._encoders import encoder
from zoo.models._family import Family, StoredWeight
from zoo.nn._keys import split_key
from zoo.nn._parts import call_part
from zoo.nn._positions import add_rows, in_range_where_masked, positions_for
from zoo.nn._weights import scaled_normal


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
        self, c: Any, key: PRNGKeyArray, *, positions: int, types: int | None, pooler: bool
    ) -> None:
        """`pooler` is whether it has one even without a head."""
        dim, std, keys = c.hidden_size, c.init_std, jax.random.split(key, 6)
        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=std, key=keys[0])
        self.position_embedding = scaled_normal(keys[1], (positions, dim), std)
        self.type_embedding = None if types is None else scaled_normal(keys[2], (types, dim), std)
        self.norm, self.dropout = nn.LayerNorm(dim, c.norm_eps), eqx.nn.Dropout(c.dropout)
        self.blocks = _transformer.blocks(c, keys[3], post_norm=True)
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


KEYS = {
    **_transformer.KEYS,
    "vocab_size": "vocab_size",
    "max_length": "max_position_embeddings",
    "num_token_types": "type_vocab_size",
    "head_dropout": "classifier_dropout",
}
DEFAULTS = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}


def has_pooler(tensors: set[str] | None) -> bool:
    return tensors is None or any(name.startswith("pooler.") for name in tensors)


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> BERTConfig:
    hf.require(stored, position_embedding_type=("absolute",))
    fields = encoder.read_head(stored, "Bert") | hf.read_keys({**DEFAULTS, **stored}, KEYS)
    return BERTConfig(**fields, pooler=has_pooler(tensors))


def names(
    c: encoder.TextEncoderConfig, prefix: str, **in_block: str
) -> dict[str, str | StoredWeight]:
    """`prefix` starts the encoder's names if it has a head. `in_block` replaces rows of a block."""
    base = prefix if c.num_classes else ""
    block = {
        **_transformer.NAMES,
        **{f"attention.{name}": f"attention.self.{name}" for name in ("query", "key", "value")},
        "attention_norm": "attention.output.LayerNorm",
        "feed_forward_norm": "output.LayerNorm",
    }
    return {
        "embedding": base + "embeddings.word_embeddings",
        "position_embedding": base + "embeddings.position_embeddings.weight",
        "type_embedding": base + "embeddings.token_type_embeddings.weight",
        "norm": base + "embeddings.LayerNorm",
        **hf.in_blocks(base + "encoder.layer.{}.", block | in_block),
        "pooler": base + "pooler.dense",
        "head": "classifier",
    }


FAMILY = Family(
    model=BERT,
    model_types=("bert",),
    read_config=_read,
    write_config=lambda c: encoder.write_head(c, "bert", "Bert") | hf.write_keys(c, KEYS),
    names=lambda c: names(c, "bert."),
    kind="encoder",
    example=lambda n: BERTConfig(**encoder.example_sizes(n)),
    prefix="bert.",
    renamed={"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"},
    other_settings=r"position_embedding_type|directionality|pooler_\w+|sbert_\w+|sentence_transformers",
    ignored=r"embeddings\.position_ids|pooler\..*",  # a pooler, beside a head that reads none
    dropped=r"cls\.(predictions|seq_relationship)\..*",
    checkpoints={"bert": "dslim/bert-base-NER"},
)
