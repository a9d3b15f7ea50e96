"""What attention keeps of earlier tokens.

Token `t` lies in row `t % rows`. So a cache with as many rows as the window is a ring.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from zoo._kernels import PADDING
from zoo._sharding import Split, constrain
from zoo.nn._positions import default_positions

BY_HEADS = Split("tensor", None)  # of (..., heads, size)


class History(NamedTuple):
    """What the masks, segments and positions of earlier calls have said."""

    segments: Int[Array, " rows"]  # of each row's token; PADDING for a masked one, or none
    last_segment: Int[Array, ""]
    origin: Int[Array, ""]  # the token at position 0; the next one, while all have been masked


class KVCache(eqx.Module):
    """What attention keeps of earlier tokens. `Attention.init_cache` makes an empty one.

    Args:
        keys: of shape `(rows, kv_heads, size)`. There is a row for each token of the capacity, or
            of a causal layer's window if that is shorter.
        values: likewise.
        length: how many tokens it has been given.
        history: their masks and positions. By default, none is masked.
    """

    keys: Float[Array, "rows kv_heads size"]
    values: Float[Array, "rows kv_heads size"]
    length: Int[Array, ""]
    history: History

    def __init__(
        self,
        keys: Float[Array, "rows kv_heads size"],
        values: Float[Array, "rows kv_heads size"],
        length: Int[Array, ""],
        history: History | None = None,
    ):
        if history is None:
            row = jax.lax.broadcasted_iota(jnp.int32, keys.shape[:-2], keys.ndim - 3)
            segments = jnp.where(row < jnp.asarray(length)[..., None], 0, jnp.int32(PADDING))
            history = History(segments, *jnp.zeros((2, *keys.shape[:-3]), jnp.int32))
        self.keys, self.values, self.length, self.history = keys, values, length, history


class Keys(NamedTuple):
    """Keys and values, each with its token's segment, and its token's index in the text."""

    keys: Float[Array, "keys kv_heads size"]
    values: Float[Array, "keys kv_heads size"]
    segments: Int[Array, " keys"]
    tokens: Int[Array, " keys"]


def tokens_in(cache: KVCache) -> Int[Array, " rows"]:
    """The index of each row's token; negative for an empty row."""
    rows, newest = len(cache.keys), cache.length - 1
    return newest - (newest - jnp.arange(rows, dtype=jnp.int32)) % rows


def next_positions(
    cache: KVCache, mask: Bool[Array, " time"], segment_ids: Int[Array, " time"]
) -> Int[Array, " time"]:
    """`default_positions` of the tokens that follow the cached ones."""
    time, first = len(mask), cache.length - cache.history.origin
    goes_on = jnp.cumsum(segment_ids != cache.history.last_segment) == 0
    later = jnp.where(goes_on, first + jnp.arange(time), default_positions(time, None, segment_ids))
    return jnp.where(first > 0, later, default_positions(time, mask, segment_ids))


def next_origin(
    cache: KVCache, mask: Bool[Array, " time"], positions: Int[Array, " time"]
) -> Int[Array, ""]:
    has_begun = (cache.history.origin < cache.length) | mask.any()
    return (cache.length + len(mask) - jnp.where(has_begun, positions[-1] + 1, 0)).astype(jnp.int32)


def appended(cache: KVCache, new: Keys, is_ring: bool) -> tuple[Keys, Keys, Array | int]:
    """The cache's new rows; what the new tokens attend to; and the first one's place in that."""
    old = Keys(cache.keys, cache.values, cache.history.segments, tokens_in(cache))
    new = jax.tree.map(lambda a, like: a.astype(like.dtype), new, old)
    rows, time = len(old.keys), len(new.keys)
    if is_ring and time > 1:  # they would overwrite what the first of them still sees
        in_order = jax.tree.map(lambda a: jnp.roll(a, -cache.length, 0), old)
        seen = jax.tree.map(lambda *pair: jnp.concatenate(pair), in_order, new)
        kept = jax.tree.map(lambda a: jnp.roll(a[-rows:], cache.length + time, 0), seen)
        return _by_heads(kept), _by_heads(seen), rows

    def write(old: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(old, new, cache.length % rows, 0)

    kept = _by_heads(jax.tree.map(write, old, new))
    # All of a ring is within the window of its newest token, as if that came last.
    return kept, kept, rows - 1 if is_ring else cache.length


def _by_heads(rows: Keys) -> Keys:
    return rows._replace(
        keys=constrain(rows.keys, BY_HEADS), values=constrain(rows.values, BY_HEADS)
    )
