"""Attention of a sequence to itself, however its queries, keys and values are made."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo._base import UsageError
from zoo._kernels import PADDING, Pattern, Segments, Visibility
from zoo._sharding import constrain, constrain_sequence
from zoo.nn._heads import AbstractAttention, merged_heads
from zoo.nn._kv_cache import (
    BY_HEADS,
    History,
    Keys,
    KVCache,
    appended,
    next_origin,
    next_positions,
    tokens_in,
)
from zoo.nn._linear import Linear
from zoo.nn._parts import call_part
from zoo.nn._positions import default_positions, reaches
from zoo.nn._rotary import Rotary
from zoo.nn._weights import float_type_of


class Tokens(NamedTuple):
    """What is rotated, and how far."""

    x: Float[Array, "time dim"]
    positions: Int[Array, " time"]
    is_long: Bool[Array, " time"] | None  # for LongRoPE


class Seen(NamedTuple):
    """The keys and values that a layer's queries attend to."""

    keys: Float[Array, "keys kv_heads size"]
    values: Float[Array, "keys kv_heads size"]
    visibility: Visibility
    own_keys: bool  # whether they are those of the queries' tokens, and of no others
    positions: Int[Array, " time"]  # of the queries
    is_long: Bool[Array, " time"] | None


class AbstractSelfAttention(AbstractAttention):
    """Masks, positions and the cache."""

    causal: bool = eqx.field(static=True)
    window: int | None = eqx.field(static=True)
    output: eqx.AbstractVar[Linear]
    rotary: eqx.AbstractVar[Rotary | None]
    _mesh_axes = ("context",)
    _cached_parts = ()

    @abc.abstractmethod
    def _queries_keys_values(self, tokens: Tokens) -> tuple[Array, Array, Array]:
        """As `_attend` takes them, and as the cache keeps the last two."""

    def _output(
        self, x: Array, q: Array, seen: Seen, bias: Array | None, key: PRNGKeyArray | None
    ) -> Float[Array, "time dim"]:
        return call_part(self.output, self._mixed(q, seen, bias=bias, key=key))

    def _mixed(self, q: Array, seen: Seen, **options: Any) -> Float[Array, "time features"]:
        keys, values, visibility, own_keys, *_ = seen
        y = self._attend(q, keys, values, visibility, own_keys=own_keys, **options)
        return merged_heads(y)

    def _read(
        self,
        x: Array,
        mask: Any,
        positions: Any,
        segment_ids: Any,
        cache: KVCache | None,
        bias: Array | None,
        lent: Mapping[str, Seen] | None,
    ) -> tuple[Array, Seen, KVCache | None, Array | None]:
        """The queries, what they see, the new cache, and the bias for the keys that are seen."""
        _check_shapes(x, mask, positions, segment_ids, cache is not None)
        if cache is not None:
            return self._continue(x, cache, mask, positions, segment_ids, bias)
        if positions is None:
            positions = default_positions(len(x), mask, segment_ids)
        is_long = None
        if (limit := self._changes_after) is not None:
            is_long = reaches(limit, positions, *_filled_in(len(x), mask, segment_ids))
        q, k, v = self._queries_keys_values(Tokens(constrain_sequence(x), positions, is_long))
        segments = None
        if mask is not None or segment_ids is not None:
            segments = _segments(*_filled_in(len(x), mask, segment_ids))
        visibility = Visibility(Pattern(self.causal, self.window), segments)
        return q, Seen(k, v, visibility, True, positions, is_long), None, bias

    @property
    def _changes_after(self) -> int | None:
        return getattr(self.rotary, "changes_after", None)

    @property
    def _row_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of one token's key and value."""
        return (self.num_kv_heads, self.head_size), (self.num_kv_heads, self.head_size)

    def init_cache(self, capacity: int) -> KVCache:
        """An empty cache.

        Args:
            capacity: how many tokens it has room for. Tokens past that give NaN. A causal layer
                whose window is no longer keeps only the window, and then takes any number.
        """
        rows = min(capacity, self.window) if self.causal and self.window else capacity
        dtype = float_type_of(self.output)
        keys, values = (
            constrain(jnp.zeros((rows, *shape), dtype), BY_HEADS) for shape in self._row_shapes
        )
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
        lent: Mapping[str, Seen] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """Attends over one sequence.

        Args:
            x: the tokens; with a `cache`, those that follow the cached ones.
            mask: False at padding, which nothing sees. A `cache` remembers it. A longer one covers
                the cache's capacity, from the first token on, and so can hide earlier tokens too.
            positions: for `rotary`. By default they count from the first unmasked token, and
                anew in each segment.
            segment_ids: a token sees only its own segment. As long as `mask`.
            cache: the keys and values of earlier tokens.
            score_bias: is added to the scores, which are then all held at once. With a `cache`,
                it covers the capacity.
            lent: the keys and values that earlier layers lend, by name. A `Series` gives it.
            key: for dropout.

        Returns:
            The output; with a `cache`, that and the new cache.
        """
        q, seen, kept, bias = self._read(x, mask, positions, segment_ids, cache, score_bias, lent)
        y = self._output(x, q, seen, bias, key)
        return y if cache is None else (y, kept)

    def _continue(
        self,
        x: Array,
        cache: KVCache,
        mask: Any,
        positions: Any,
        segment_ids: Any,
        bias: Array | None,
    ) -> tuple[Array, Seen, KVCache, Array | None]:
        time, rows = len(x), len(cache.keys)
        is_ring = self.causal and self.window == rows
        capacity = None if is_ring else rows
        covered = max(len(given) for given in (x, mask, segment_ids) if given is not None)
        if capacity is not None and time > capacity:
            raise UsageError(f"{time} tokens do not fit in a cache for {rows}. Make a larger one.")
        if covered > time:
            if capacity not in (None, covered):
                raise UsageError(
                    f"mask and segment_ids must cover the {time} tokens, or the cache's capacity "
                    f"of {capacity}, but cover {covered}."
                )
            cache, mask, positions, segment_ids = _of_the_whole_text(
                cache, time, *_filled_in(covered, mask, segment_ids), positions
            )
            capacity = covered
        mask, segment_ids = _filled_in(time, mask, segment_ids)
        if positions is None:
            positions = next_positions(cache, mask, segment_ids)

        is_long = None
        if (limit := self._changes_after) is not None:
            is_long = reaches(limit, positions, mask, segment_ids)
            # Keys that were cached while the text was short are of no use once it is long.
            before = cache.length - cache.history.origin
            is_stale = is_long & (segment_ids == cache.history.last_segment)
            x = jnp.where((is_stale & (before > 0) & (before <= limit))[:, None], jnp.nan, x)
        q, k, v = self._queries_keys_values(Tokens(x, positions, is_long))
        length = cache.length + time
        if capacity is not None:
            q = jnp.where(length <= capacity, q, jnp.nan)
        new = Keys(k, v, _segments(mask, segment_ids).keys, cache.length + jnp.arange(time))
        kept, seen, start = appended(cache, new, is_ring)
        if bias is not None and is_ring:
            bias = jnp.take(bias, jnp.maximum(seen.tokens, 0), axis=-1)
        segments = Segments(segment_ids, seen.segments)
        history = History(kept.segments, segment_ids[-1], next_origin(cache, mask, positions))
        visibility = Visibility(Pattern(self.causal, self.window), segments, start)
        found = Seen(seen.keys, seen.values, visibility, False, positions, is_long)
        return q, found, KVCache(kept.keys, kept.values, length, history), bias


def _filled_in(length: int, mask: Any, segment_ids: Any) -> tuple[Array, Array]:
    return (
        jnp.ones(length, bool) if mask is None else jnp.asarray(mask, bool),
        jnp.zeros(length, jnp.int32)
        if segment_ids is None
        else jnp.asarray(segment_ids, jnp.int32),
    )


def _segments(mask: Array, segment_ids: Array) -> Segments:
    """Padding is a segment of keys that no query is in."""
    return Segments(segment_ids, jnp.where(mask, segment_ids, PADDING))


def _of_the_whole_text(
    cache: KVCache, time: int, mask: Array, segment_ids: Array, positions: Array | None
) -> tuple[KVCache, Array, Array, Array]:
    """The cache as a mask of all tokens has it, and the next tokens' mask, positions and ids."""

    def upcoming(a: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(a, cache.length, time)

    tokens = tokens_in(cache)
    segments = jnp.where(tokens < 0, PADDING, _segments(mask, segment_ids).keys[tokens])
    cache = KVCache(
        cache.keys, cache.values, cache.length, cache.history._replace(segments=segments)
    )
    if positions is None:
        positions = upcoming(default_positions(len(mask), mask, segment_ids))
    return cache, upcoming(mask), positions, upcoming(segment_ids)


def _check_shapes(x: Array, mask: Any, positions: Any, segment_ids: Any, is_cached: bool) -> None:
    if x.ndim != 2:
        raise UsageError(
            f"Attention takes one sequence of shape (time, dim), but got {x.shape}. "
            "Map over a batch with zoo.batched."
        )
    covered = len(x)
    if is_cached:
        covered = max(covered, *(0 if a is None else a.size for a in (mask, segment_ids)))
    for name, given, length in (
        ("mask", mask, covered),
        ("segment_ids", segment_ids, covered),
        ("positions", positions, len(x)),
    ):
        if given is not None and given.shape != (length,):
            raise UsageError(f"{name} must have shape ({length},), but has {given.shape}.")
