"""DistilBERT."""

import dataclasses
from typing import Any

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.models._encoders import bert, encoder
from zoo.nn import call_part


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistilBERTConfig(encoder.TextEncoderConfig):
    """The sizes of a `DistilBERT`. The defaults are the base model's, without dropout."""

    num_layers: int = 6


class DistilBERT(bert.AbstractBERT):
    """BERT without token types, and with a ReLU before a sequence's classes.

    Args:
        config: a `DistilBERTConfig`.
        key: for the initial values.
    """

    def __init__(self, config: DistilBERTConfig, *, key: PRNGKeyArray):
        self._build(
            config,
            key,
            positions=config.max_length,
            types=None,
            pooler=False,
            attention_output_dropout=0.0,
        )

    def _pool(self, first: Float[Array, " dim"], key: Any) -> Float[Array, " dim"]:
        return jax.nn.relu(call_part(self.pooler, first))
