"""RoBERTa."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._errors import check_count
from zoo.models import _hugging_face as hf
from zoo.models._encoders import bert, encoder
from zoo.nn._positions import in_range_where_masked


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoBERTaConfig(bert.BERTConfig):
    """The sizes of a `RoBERTa` or an `XLMRoBERTa`: those of a `BERTConfig`, and this.

    Args:
        pad_id: the padding token. It takes no position, and the others' rows come after its own.
    """

    vocab_size: int = 50265
    norm_eps: float = 1e-5
    num_token_types: int = 1
    pad_id: int = 1


class AbstractRoBERTa(bert.AbstractBERT):
    """BERT with positions that skip the padding token, and dropout before its pooler too."""

    def _position_rows(self, tokens: Array, mask: Any, positions: Any, segment_ids: Any) -> Array:
        rows = super()._position_rows(tokens, mask, positions, segment_ids)
        if positions is not None:
            return rows + self.config.pad_id + 1
        real = tokens != self.config.pad_id
        count, start = jnp.cumsum(real), jnp.arange(len(tokens)) - rows
        counted = jnp.where(real, count - (count - real)[start], 0)
        return in_range_where_masked(counted, mask, self.config.max_length) + self.config.pad_id

    def _pool(self, first: Float[Array, " dim"], key: Any) -> Float[Array, " dim"]:
        return super()._pool(self._drop(first, key), None)


class RoBERTa(AbstractRoBERTa):
    """A bidirectional text encoder, or a classifier of sequences or of tokens.

    Args:
        config: a `RoBERTaConfig`.
        key: for the initial values.
    """

    def __init__(self, config: RoBERTaConfig, *, key: PRNGKeyArray):
        c = config
        self._build(c, key, positions=position_rows(c), types=c.num_token_types, pooler=c.pooler)


def position_rows(c: Any) -> int:
    return c.max_length + c.pad_id + 1


_KEYS = bert.KEYS | {"pad_id": "pad_token_id"}
_DEFAULTS = bert.DEFAULTS | {
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "pad_token_id": 1,
}


def read(stored: Mapping[str, Any], tensors: set[str] | None, name: str) -> RoBERTaConfig:
    hf.require(stored, position_embedding_type=("absolute",))
    fields = encoder.read_head(stored, name) | hf.read_keys({**_DEFAULTS, **stored}, _KEYS)
    check_count("pad_token_id", fields["pad_id"], 0)
    fields["max_length"] -= fields["pad_id"] + 1
    return RoBERTaConfig(**fields, pooler=bert.has_pooler(tensors))


def write(c: RoBERTaConfig, model_type: str, name: str) -> dict[str, Any]:
    stored = encoder.write_head(c, model_type, name) | hf.write_keys(c, _KEYS)
    return stored | {"max_position_embeddings": position_rows(c)}


def head_names(c: encoder.TextEncoderConfig) -> dict[str, str]:
    return {"pooler": "classifier.dense", "head": "classifier.out_proj"} if encoder.pools(c) else {}


FAMILY = dataclasses.replace(
    bert.FAMILY,
    model=RoBERTa,
    model_types=("roberta",),
    read_config=lambda stored, tensors: read(stored, tensors, "Roberta"),
    write_config=lambda c: write(c, "roberta", "Roberta"),
    names=lambda c: bert.names(c, "roberta.") | head_names(c),
    example=lambda n: RoBERTaConfig(**encoder.example_sizes(n)),
    prefix="roberta.",
    dropped=r"lm_head\..*",
    checkpoints={"roberta": "FacebookAI/roberta-base"},
)
