"""Attention over queries, keys and values that are already projected."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

PADDING = jnp.iinfo(jnp.int32).min  # the segment of a key that nothing may see


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Which keys a query sees, by their distance."""

    causal: bool
    window: int | None

    def allows(self, distance: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        """`distance` is the query's index minus the key's."""
        allowed = distance >= 0 if self.causal else jnp.ones(distance.shape, bool)
        return allowed if self.window is None else allowed & (abs(distance) < self.window)


def attend(
    q: Float[Array, "time heads size"],
    k: Float[Array, "keys kv_heads size"],
    v: Float[Array, "keys kv_heads size"],
    pattern: Pattern,
    segments: tuple[Int[Array, " time"], Int[Array, " keys"]] | None,
    start: Int[Array, ""] | int = 0,
    implementation: Literal["xla", "cudnn"] | None = None,
) -> Float[Array, "time heads size"]:
    """A query sees the keys of its own segment that `pattern` allows; with none, it gives zeros.

    `start` is the index of the first query among the keys.
    """
    if segments is None and pattern.window is None and len(q) == len(k):
        # Without an explicit mask, a fused kernel can skip what a causal one hides.
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=pattern.causal, implementation=implementation
        )
    seen = pattern.allows(start + jnp.arange(len(q))[:, None] - jnp.arange(len(k))[None, :])
    if segments is not None:
        seen &= segments[0][:, None] == segments[1][None, :]
    out = jax.nn.dot_product_attention(q, k, v, mask=seen[None], implementation=implementation)
    return jnp.where(seen.any(-1)[:, None, None], out, 0)
