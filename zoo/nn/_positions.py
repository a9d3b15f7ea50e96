"""The positions of a sequence's tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from zoo._base import UsageError
from zoo._kernels import add_shared, take_rows, widened
from zoo._sharding import gathered


def default_positions(
    length: int, mask: Bool[Array, " time"] | None, segment_ids: Int[Array, " time"] | None
) -> Int[Array, " time"]:
    """Counts from the first unmasked token, and anew in each segment."""
    index = jnp.arange(length)
    start = 0 if mask is None else jnp.argmax(mask)
    if segment_ids is not None:
        begins = segment_ids != jnp.roll(segment_ids, 1)
        start = jnp.maximum(start, jax.lax.cummax(jnp.where(begins, index, 0)))
    return jnp.maximum(index - start, 0)


def reaches(
    limit: int,
    positions: Int[Array, " time"],
    mask: Bool[Array, " time"],
    segment_ids: Int[Array, " time"],
) -> Bool[Array, " time"]:
    """Whether each token's text has an unmasked one at this position, or later."""
    texts = jnp.cumsum(segment_ids != jnp.roll(segment_ids, 1).at[0].set(segment_ids[0]))
    is_far = (mask & (positions >= limit)).astype(jnp.int32)
    return jnp.zeros_like(is_far).at[texts].max(is_far)[texts] > 0


def positions_for(
    tokens: Array, mask: Any, positions: Any, segment_ids: Any, limit: int | None
) -> Int[Array, " time"]:
    """Checks a model's inputs. `limit` is the size of its table of positions, if it has one."""
    if jnp.ndim(tokens) != 1:
        raise UsageError(
            f"The model takes one sequence of shape (time,), but got {jnp.shape(tokens)}. "
            "Map over a batch with zoo.batched(model)."
        )
    if positions is None:
        if limit is not None and len(tokens) > limit and segment_ids is None:
            raise UsageError(f"{len(tokens)} tokens exceed the model's context length, {limit}.")
        positions = default_positions(len(tokens), mask, segment_ids)
    return positions if limit is None else in_range_where_masked(positions, mask, limit)


def add_rows(
    x: Float[Array, "time dim"], table: Float[Array, "rows dim"], rows: Int[Array, " time"]
) -> Float[Array, "time dim"]:
    """`x + table[rows]`, with NaN for a row that the table lacks."""
    found = take_rows(widened(gathered(table)), rows, "fill")
    return add_shared(x, found).astype(jnp.result_type(x, table))


def in_range_where_masked(ids: Array, mask: Array | None, count: int) -> Array:
    """Padding may have any id. One that a table lacks would give NaN, which no mask removes."""
    return ids if mask is None else jnp.where(mask, ids, jnp.clip(ids, 0, count - 1))
