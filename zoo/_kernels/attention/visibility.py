"""Which keys a query sees."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

PADDING = int(np.iinfo(np.int32).min)  # the segment of a key that nothing may see


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Which keys a query sees, by their distance."""

    causal: bool
    window: int | None

    def allows(self, distance: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        """`distance` is the query's index minus the key's."""
        allowed = distance >= 0 if self.causal else jnp.ones(distance.shape, bool)
        return allowed if self.window is None else allowed & (abs(distance) < self.window)

    def allows_any(self, distance: Int[Array, "*shape"], size: int) -> Bool[Array, "*shape"]:
        """For two blocks of `size` tokens whose first ones are `distance` apart."""
        return self.allows(
            jnp.clip(jnp.zeros_like(distance), distance - size + 1, distance + size - 1)
        )

    def needed_pairs(self, rows: np.ndarray, columns: np.ndarray, size: int) -> int:
        """How many `allows_any` allows, among blocks that start at these tokens."""
        apart = np.subtract.outer(rows, columns)
        nearest = np.clip(0, apart - size + 1, apart + size - 1)
        needed = abs(nearest) < (np.inf if self.window is None else self.window)
        return int(np.sum(needed & (nearest >= 0) if self.causal else needed))

    def share_of_blocks(self, blocks: int, size: int) -> float:
        starts = size * np.arange(blocks)
        return self.needed_pairs(starts, starts, size) / blocks**2


class Segments(NamedTuple):
    """A query sees only the keys of its own segment."""

    queries: Int[Array, " time"]
    keys: Int[Array, " keys"]


class Visibility(NamedTuple):
    """With a cache, `start` is the index of the first query among the keys."""

    pattern: Pattern
    segments: Segments | None = None
    start: Int[Array, ""] | int = 0

    def matrix(self, queries: int, keys: int) -> Bool[Array, "time keys"]:
        distance = self.start + jnp.arange(queries)[:, None] - jnp.arange(keys)[None, :]
        seen = self.pattern.allows(distance)
        if self.segments is not None:
            seen &= self.segments.queries[:, None] == self.segments.keys[None, :]
        return seen

    def segments_or_one(self, queries: int, keys: int) -> Segments:
        return self.segments or Segments(jnp.zeros(queries, jnp.int32), jnp.zeros(keys, jnp.int32))
