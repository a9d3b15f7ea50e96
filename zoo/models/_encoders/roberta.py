"""RoBERTa."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.models._encoders import bert
from zoo.nn import in_range_where_masked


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
