"""What the text encoders share: their call, and their two kinds of head."""

import abc
import dataclasses
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo import nn
from zoo._base import UsageError
from zoo.models._encoder_config import EncoderConfig
from zoo.nn import call_part, split_key


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextEncoderConfig(EncoderConfig):
    """What all their configs have.

    Args:
        vocab_size: the number of tokens.
        max_length: the most tokens in a text.
        num_classes: if given, the model is a classifier.
        classify: whether that labels the whole "sequence", or each of its "tokens".
        head_dropout: of what the head reads, if not `dropout`.
    """

    vocab_size: int = 30522
    max_length: int = 512
    num_classes: int | None = None
    classify: Literal["sequence", "tokens"] = "sequence"
    head_dropout: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classify not in ("sequence", "tokens"):
            raise UsageError(f'classify is {self.classify!r}; use "sequence" or "tokens".')


class AbstractTextEncoder(eqx.Module):
    """Hidden states for each token, and with a head, logits."""

    dropout: eqx.AbstractVar[eqx.nn.Dropout]
    head: eqx.AbstractVar[nn.Linear | None]
    config: eqx.AbstractVar[Any]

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
        if token_types is not None and "num_token_types" not in vars(self.config):
            raise UsageError(f"{type(self).__name__} has no token types. Leave them out.")
        return self._encode(tokens, mask, positions, segment_ids, token_types, key)

    def __call__(
        self,
        tokens: Int[Array, " time"],
        mask: Bool[Array, " time"] | None = None,
        positions: Int[Array, " time"] | None = None,
        segment_ids: Int[Array, " time"] | None = None,
        *,
        token_types: Int[Array, " time"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "*time last"]:
        """A classifier's logits, for the sequence or for each token; without a head, `features`.

        `tokens`, `mask`, `positions`, `segment_ids`, `token_types` and `key` are as in `features`.
        """
        keys = split_key(key, 3)
        x = self.features(
            tokens, mask, positions, segment_ids, token_types=token_types, key=keys[0]
        )
        if self.head is None:
            return x
        return call_part(self.head, self._drop(self._for_head(x, mask, keys[2]), keys[1]))

    @abc.abstractmethod
    def _encode(
        self, tokens: Array, mask: Any, positions: Any, segment_ids: Any, types: Any, key: Any
    ) -> Float[Array, "time dim"]: ...

    @abc.abstractmethod
    def _for_head(self, x: Float[Array, "time dim"], mask: Any, key: Any) -> Array:
        """One vector, or one for each token."""

    def _drop(self, x: Array, key: PRNGKeyArray | None) -> Array:
        if self.config.head_dropout is None:
            return self.dropout(x, key=key)
        return eqx.nn.Dropout(self.config.head_dropout, inference=self.dropout.inference)(
            x, key=key
        )


def first_token(x: Float[Array, "time dim"], mask: Any) -> Float[Array, " dim"]:
    """The first that is not masked."""
    first = jnp.arange(len(x)) == (0 if mask is None else jnp.argmax(mask))
    return jnp.where(first[:, None], x, 0).sum(0)


def pools(c: TextEncoderConfig) -> bool:
    return c.num_classes is not None and c.classify == "sequence"
