"""Attention over queries, keys and values that are already projected."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from zoo._parallel.blockwise import PADDING, Pattern, Places, attend_blocks, block_size, padded
from zoo._parallel.cpu import attend_in_bands, on_cpu
from zoo._parallel.ring import attend_in_ring
from zoo._parallel.saving import saving_only_inputs
from zoo._sharding.mesh import ambient_sizes

LONGEST_DENSE = 1024  # queries; beyond, the scores are never held whole


def attend(
    q: Float[Array, "time heads size"],
    k: Float[Array, "keys kv_heads size"],
    v: Float[Array, "keys kv_heads size"],
    pattern: Pattern,
    segments: tuple[Int[Array, " time"], Int[Array, " keys"]] | None,
    start: Int[Array, ""] | int | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
) -> Float[Array, "time heads size"]:
    """A query sees the keys of its own segment that `pattern` allows; with none, it gives zeros.

    With a cache, `start` is the index of the first query among the keys.
    """
    devices = ambient_sizes().get("context", 1) if start is None else 1
    start = jnp.int32(0) if start is None else start
    ids = segments or (jnp.zeros(len(q), jnp.int32), jnp.zeros(len(k), jnp.int32))
    if devices > 1:
        return attend_in_ring(q, k, v, pattern, ids, devices)
    if len(q) > LONGEST_DENSE and implementation is None:
        size = block_size(len(q))
        rows = Places(start + jnp.arange(0, len(q), size), padded(ids[0], size).reshape(-1, size))
        columns = Places(
            jnp.arange(0, len(k), size), padded(ids[1], size, PADDING).reshape(-1, size)
        )
        blocks = padded(q, size), padded(k, size), padded(v, size)
        return attend_blocks(*blocks, pattern, rows, columns)[: len(q)]
    banded, square = implementation is None and on_cpu(), len(q) == len(k)
    if not banded and square and segments is None and pattern.window is None:
        # Without an explicit mask, a fused kernel can skip what a causal one hides.
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=pattern.causal, implementation=implementation
        )
    seen = pattern.allows(start + jnp.arange(len(q))[:, None] - jnp.arange(len(k))[None, :])
    if segments is not None:
        seen &= ids[0][:, None] == ids[1][None, :]
    if banded:
        bands = functools.partial(attend_in_bands, triangular=pattern.causal and square)
        out = saving_only_inputs(bands)(q, k, v, seen)
    else:
        out = jax.nn.dot_product_attention(q, k, v, mask=seen[None], implementation=implementation)
    return out if segments is None else jnp.where(seen.any(-1)[:, None, None], out, 0)
