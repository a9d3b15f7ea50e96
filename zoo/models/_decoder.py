"""What the language models share."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo._errors import UsageError
from zoo._sharding.constraints import constrain_sequence
from zoo.nn import Block, Embedding, OutputHead, Stack
from zoo.nn._keys import split_key
from zoo.nn._rotary import default_positions


def positions_for(
    tokens: Array, mask: Any, positions: Any, segment_ids: Any, limit: int | None
) -> Int[Array, " time"]:
    """Checks a model's inputs. `limit` is the size of its table of positions, if it has one."""
    if jnp.ndim(tokens) != 1:
        raise UsageError(
            f"The model takes one sequence of shape (time,), but got {jnp.shape(tokens)}. "
            "Map over a batch with zoo.batched(model)."
        )
    if positions is not None:
        return positions
    if limit is not None and len(tokens) > limit and segment_ids is None:
        raise UsageError(f"{len(tokens)} tokens exceed the model's context length, {limit}.")
    return default_positions(len(tokens), mask, segment_ids)


def look_up(table: Float[Array, "rows dim"], rows: Int[Array, " time"]) -> Float[Array, "time dim"]:
    """NaN for a row that the table lacks."""
    return jnp.take(table, rows, axis=0, mode="fill")


class AbstractDecoder(eqx.Module):
    """An embedding, a stack of causal blocks, a norm, and a head unless the embedding is tied."""

    embedding: Embedding
    blocks: Stack
    norm: Any
    head: OutputHead | None
    config: Any = eqx.field(static=True)

    def _embed(self, rows: Array, positions: Array, key: PRNGKeyArray | None) -> Array:
        """The first block's input, from the tokens' rows of the embedding."""
        return rows

    @property
    def _position_limit(self) -> int | None:
        return None

    @property
    def _vocabulary(self) -> Embedding | OutputHead:
        return self.embedding if self.head is None else self.head

    def features_and_loss(
        self,
        tokens: Int[Array, " time"],
        mask: Bool[Array, " time"] | None = None,
        positions: Int[Array, " time"] | None = None,
        segment_ids: Int[Array, " time"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "time dim"], Float[Array, ""]]:
        """`features`, and the mean of the blocks' balancing losses: 0 without experts."""
        return self._from_rows(self.embedding(tokens), tokens, mask, positions, segment_ids, key)

    def _from_rows(
        self,
        rows: Float[Array, "time dim"],
        tokens: Int[Array, " time"],
        mask: Array | None,
        positions: Array | None,
        segment_ids: Array | None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "time dim"], Float[Array, ""]]:
        positions = positions_for(tokens, mask, positions, segment_ids, self._position_limit)
        keys = split_key(key, 2)
        x, losses = self.blocks.scan(
            Block.with_loss,
            constrain_sequence(self._embed(rows, positions, keys[0])),
            mask=mask,
            positions=positions,
            segment_ids=segment_ids,
            key=keys[1],
        )
        return constrain_sequence(self.norm(x)), losses.mean()

    def features(
        self,
        tokens: Int[Array, " time"],
        mask: Bool[Array, " time"] | None = None,
        positions: Int[Array, " time"] | None = None,
        segment_ids: Int[Array, " time"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time dim"]:
        """The hidden states that the head reads."""
        return self.features_and_loss(tokens, mask, positions, segment_ids, key=key)[0]

    def __call__(
        self,
        tokens: Int[Array, " time"],
        mask: Bool[Array, " time"] | None = None,
        positions: Int[Array, " time"] | None = None,
        segment_ids: Int[Array, " time"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time vocab_size"]:
        """Logits for each next token. `mask` is False at padding.

        By default, positions count from the first unmasked token, and anew in each segment.
        """
        return self._vocabulary.logits(self.features(tokens, mask, positions, segment_ids, key=key))
