"""Attention of a sequence to itself, however its queries, keys and values are made."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo._errors import UsageError
from zoo._kernels.visibility import PADDING, Pattern, Segments, Visibility
from zoo._sharding.constraints import constrain, constrain_sequence
from zoo.nn._heads import BY_HEADS, AbstractAttention, KVCache, merged_heads
from zoo.nn._linear import Linear
from zoo.nn._parts import call_part
from zoo.nn._positions import default_positions


class AbstractSelfAttention(AbstractAttention):
    """Masks, positions and the cache."""

    causal: bool = eqx.field(static=True)
    window: int | None = eqx.field(static=True)
    output: eqx.AbstractVar[Linear]
    _mesh_axes = ("context",)

    @abc.abstractmethod
    def _queries_keys_values(
        self, x: Float[Array, "time dim"], positions: Int[Array, " time"]
    ) -> tuple[Array, Array, Array]:
        """Each of shape (time, heads, head_size)."""

    def _read_out(self, y: Float[Array, "time heads size"]) -> Float[Array, "time dim"]:
        return call_part(self.output, merged_heads(y))

    def init_cache(self, capacity: int) -> KVCache:
        """An empty cache.

        Args:
            capacity: how many tokens it has room for. Tokens past that give NaN.
        """
        shape = (capacity, self.num_kv_heads, self.head_size)
        dtype = jax.tree.leaves(self.output)[0].dtype
        keys, values = (constrain(jnp.zeros(shape, dtype), BY_HEADS) for _ in range(2))
        return KVCache(keys, values, jnp.zeros((), jnp.int32))

    def __call__(
        self,
        x: Float[Array, "time dim"],
        *,
        mask: Bool[Array, " keys"] | None = None,
        positions: Int[Array, " time"] | None = None,
        segment_ids: Int[Array, " keys"] | None = None,
        cache: KVCache | None = None,
        score_bias: Float[Array, "heads time keys"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """Attends over one sequence.

        Args:
            x: the tokens; with a `cache`, those that follow the cached ones.
            mask: False at padding, which nothing sees. With a `cache`, it covers its capacity.
            positions: for `rotary`. By default they count from the first unmasked token, and
                anew in each segment.
            segment_ids: a token sees only its own segment. As long as `mask`.
            cache: the keys and values of earlier tokens.
            score_bias: is added to the scores, which are then all held at once.
            key: for dropout.

        Returns:
            The output; with a `cache`, that and the new cache.
        """
        time, start = len(x), 0 if cache is None else cache.length
        total = time if cache is None else len(cache.keys)
        _check_shapes(x, total, mask, positions, segment_ids)
        if positions is None:
            positions = default_positions(total, mask, segment_ids)
            positions = jax.lax.dynamic_slice_in_dim(positions, start, time)
        q, k, v = self._queries_keys_values(
            constrain_sequence(x) if cache is None else x, positions
        )
        if cache is not None:
            cache = _append(cache, k, v)
            q, k, v = jnp.where(cache.length <= total, q, jnp.nan), cache.keys, cache.values
            if not self.causal:  # nothing else would hide the empty slots
                filled = jnp.arange(total) < cache.length
                mask = filled if mask is None else filled & mask.astype(bool)
        segments = _segments(mask, segment_ids, start, time)
        visibility = Visibility(Pattern(self.causal, self.window), segments, start)
        y = self._attend(q, k, v, visibility, own_keys=cache is None, bias=score_bias, key=key)
        return self._read_out(y) if cache is None else (self._read_out(y), cache)


def _append(cache: KVCache, keys: Array, values: Array) -> KVCache:
    def write(old: Array, new: Array) -> Array:
        return constrain(jax.lax.dynamic_update_slice_in_dim(old, new, cache.length, 0), BY_HEADS)

    return KVCache(write(cache.keys, keys), write(cache.values, values), cache.length + len(keys))


def _segments(mask: Any, segment_ids: Any, start: Any, time: int) -> Segments | None:
    """Padding is a segment of keys that no query is in."""
    if mask is None and segment_ids is None:
        return None
    ids = jnp.zeros(len(mask), jnp.int32) if segment_ids is None else segment_ids.astype(jnp.int32)
    of_keys = ids if mask is None else jnp.where(mask, ids, PADDING)
    return Segments(jax.lax.dynamic_slice_in_dim(ids, start, time), of_keys)


def _check_shapes(x: Array, total: int, mask: Any, positions: Any, segment_ids: Any) -> None:
    if x.ndim != 2:
        raise UsageError(
            f"Attention takes one sequence of shape (time, dim), but got {x.shape}. "
            "Map over a batch with zoo.batched."
        )
    if len(x) > total:
        raise UsageError(f"{len(x)} tokens do not fit in a cache for {total}. Make a larger one.")
    for name, given, length in (
        ("mask", mask, total),
        ("segment_ids", segment_ids, total),
        ("positions", positions, len(x)),
    ):
        if given is not None and given.shape != (length,):
            raise UsageError(f"{name} must have shape ({length},), but has {given.shape}.")
