"""BERT, as an encoder or a sequence classifier."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo import nn
from zoo.models import _encoder
from zoo.models import _hugging_face as hf
from zoo.models._family import Family, StoredWeight
from zoo.nn._keys import split_key
from zoo.nn._parts import call_part
from zoo.nn._positions import add_rows, in_range_where_masked, positions_for
from zoo.nn._weights import scaled_normal


@dataclasses.dataclass(frozen=True, kw_only=True)
class BERTConfig(_encoder.EncoderConfig):
    """The sizes of a `BERT`. The defaults are BERT-base's, without dropout.

    Args:
        vocab_size: the number of tokens.
        max_length: the number of positions.
        num_token_types: the number of token types, which mark the texts of a pair.
        num_classes: if given, the model is a classifier of sequences.
        pooler: whether a model that is no classifier keeps the pooler's weights.
        hidden_size: the width of the residual stream.
        num_layers: the number of blocks.
        num_heads: the number of attention heads.
        intermediate_size: the feed-forward layers' width.
        activation: "gelu", "gelu_new", "relu" or "silu".
        norm_eps: is added to the norms' variances.
        dropout: of the embeddings and of each part's output.
        labels: the names of the classes.
        init_std: of the normal distribution that weights are drawn from.
        remat: whether the backward pass computes each block again, to save memory.
        sequence_parallel: whether `tensor` splits norms and residuals along the sequence.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
        attention_dropout: of the attention probabilities.
        head_dropout: of a classifier's pooled vector, if not `dropout`.
        implementation: "splash" or "cudnn" for a fused kernel, as in `zoo.nn.Attention`.
        extras: as JSON, what a checkpoint says beyond the model, such as how to generate. It is
            kept for export.
    """

    vocab_size: int = 30522
    max_length: int = 512
    num_token_types: int = 2
    num_classes: int | None = None
    pooler: bool = True
    head_dropout: float | None = None


class BERT(eqx.Module):
    """A bidirectional text encoder, or a classifier of sequences.

    Args:
        config: a `BERTConfig`.
        key: for the initial values.
    """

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
        """The last hidden states of one sequence.

        Args:
            tokens: the sequence.
            mask: False at padding.
            positions: by default they count from the first unmasked token, and anew in each
                segment.
            segment_ids: for packed sequences. A token sees only its own segment.
            token_types: which text of a pair each token belongs to; by default the first.
            key: for dropout.
        """
        positions = positions_for(tokens, mask, positions, segment_ids, self.config.max_length)
        types = jnp.zeros_like(positions) if token_types is None else token_types
        types = in_range_where_masked(types, mask, self.config.num_token_types)
        x = call_part(self.embedding, in_range_where_masked(tokens, mask, self.config.vocab_size))
        x = add_rows(add_rows(x, self.type_embedding, types), self.position_embedding, positions)
        keys = split_key(key, 2)
        x = self.dropout(call_part(self.norm, x), key=keys[0])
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
        """A classifier's logits, from the first unmasked token; an encoder's `features`.

        `tokens`, `mask`, `positions`, `segment_ids`, `token_types` and `key` are as in `features`.
        """
        keys = split_key(key, 2)
        x = self.features(
            tokens, mask, positions, segment_ids, token_types=token_types, key=keys[0]
        )
        if self.head is None or self.pooler is None:
            return x
        first = jnp.arange(len(x)) == (0 if mask is None else jnp.argmax(mask))
        pooled = jnp.tanh(self.pooler(jnp.where(first[:, None], x, 0).sum(0)))
        dropout = self.dropout
        if self.config.head_dropout is not None:
            dropout = eqx.nn.Dropout(self.config.head_dropout, inference=self.dropout.inference)
        return self.head(dropout(pooled, key=keys[1]))


_KEYS = {
    **_encoder.KEYS,
    "vocab_size": "vocab_size",
    "max_length": "max_position_embeddings",
    "num_token_types": "type_vocab_size",
    "head_dropout": "classifier_dropout",
}
_DEFAULTS = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
_CLASSIFIER = "BertForSequenceClassification"


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> BERTConfig:
    kind = hf.architecture(
        stored, "BertModel", _CLASSIFIER, "BertForMaskedLM", "BertForPreTraining"
    )
    hf.require(stored, position_embedding_type=("absolute",), is_decoder=(False,))
    hf.require(stored, is_causal=(False,))
    pooler = tensors is None or any(name.startswith("pooler.") for name in tensors)
    labels = hf.read_labels(stored, kind == _CLASSIFIER)
    return BERTConfig(**hf.read_keys({**_DEFAULTS, **stored}, _KEYS), **labels, pooler=pooler)


def _write(config: BERTConfig) -> dict[str, Any]:
    return {
        "model_type": "bert",
        "architectures": [_CLASSIFIER if config.num_classes else "BertModel"],
        **hf.write_keys(config, _KEYS),
        **hf.write_labels(config),
    }


def _names(config: BERTConfig) -> dict[str, str | StoredWeight]:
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


FAMILY = Family(
    model=BERT,
    model_types=("bert",),
    read_config=_read,
    write_config=_write,
    names=_names,
    kind="encoder",
    example=lambda n: BERTConfig(**_encoder.example_sizes(n), vocab_size=53, max_length=64),
    prefix="bert.",
    renamed={"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"},
    other_settings=r"position_embedding_type|directionality|pooler_\w+|sbert_\w+|sentence_transformers",
    ignored=r"embeddings\.position_ids",
    dropped=r"cls\.(predictions|seq_relationship)\..*",
)
