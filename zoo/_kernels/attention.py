"""Attention over queries, keys and values that are already projected."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from zoo._kernels.blockwise import attend_blockwise
from zoo._kernels.recompute import saving_only_inputs
from zoo._kernels.selector import current_form
from zoo._kernels.visibility import Visibility

Implementation = Literal["xla", "cudnn"] | None
Queries = Float[Array, "time heads size"]
Keys = Float[Array, "keys kv_heads size"]

LONGEST_DENSE = 1024  # queries; beyond, the scores are never held whole


def attend(
    q: Queries, k: Keys, v: Keys, visibility: Visibility, implementation: Implementation = None
) -> Queries:
    """Each query's mean of the values that it sees, weighted by softmax. With none, zeros."""
    form = current_form()
    if form == "reference":
        return attend_densely(q, k, v, visibility)
    if implementation is None and len(q) > LONGEST_DENSE:
        return attend_blockwise(q, k, v, visibility)
    if implementation is None and form == "cpu":
        return _for_cpu(q, k, v, visibility)
    return _dot_product_attention(q, k, v, visibility, implementation)


def attend_densely(
    q: Queries,
    k: Keys,
    v: Keys,
    visibility: Visibility,
    dropout: Callable[[Float[Array, "heads time keys"]], Array] | None = None,
) -> Queries:
    """The reference, which holds every score. It alone can drop some of the probabilities."""
    seen, wide = visibility.matrix(len(q), len(k))[None], jnp.promote_types(q.dtype, jnp.float32)
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = jnp.einsum("qhd,khd->hqk", q, k, preferred_element_type=wide) * q.shape[-1] ** -0.5
    weights = jnp.where(seen, jax.nn.softmax(jnp.where(seen, scores, -1e30)), 0)
    weights = weights if dropout is None else dropout(weights)
    return jnp.einsum("hqk,khd->qhd", weights.astype(v.dtype), v)


def _dot_product_attention(
    q: Queries, k: Keys, v: Keys, visibility: Visibility, implementation: Implementation
) -> Queries:
    pattern = visibility.pattern
    if len(q) == len(k) and visibility.segments is None and pattern.window is None:
        # Without an explicit mask, a fused kernel can skip what a causal one hides.
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=pattern.causal, implementation=implementation
        )
    seen = visibility.matrix(len(q), len(k))
    # Under vmap, cuDNN's kernel takes a mask only if each head has its own.
    mask = jnp.broadcast_to(seen, (q.shape[1] if implementation == "cudnn" else 1, *seen.shape))
    out = jax.nn.dot_product_attention(q, k, v, mask=mask, implementation=implementation)
    return out if visibility.segments is None else _zero_where_blind(out, seen)


def _for_cpu(q: Queries, k: Keys, v: Keys, visibility: Visibility) -> Queries:
    seen = visibility.matrix(len(q), len(k))
    bands = functools.partial(_in_bands, triangular=visibility.pattern.causal and len(q) == len(k))
    out = saving_only_inputs(bands)(q, k, v, seen)
    return out if visibility.segments is None else _zero_where_blind(out, seen)


def _zero_where_blind(out: Queries, seen: Bool[Array, "time keys"]) -> Queries:
    return jnp.where(seen.any(-1)[:, None, None], out, 0)


def _in_bands(
    q: Queries, k: Keys, v: Keys, seen: Bool[Array, "time keys"], triangular: bool
) -> Queries:
    """If `triangular`, each band of queries leaves out the keys that come after it."""
    (time, heads, size), kv_heads = q.shape, k.shape[1]
    group, wide = heads // kv_heads, jnp.promote_types(q.dtype, jnp.float32)
    band = max(-(-time // 4), 64) if triangular else time
    q = (q * size**-0.5).reshape(time, kv_heads, group, size).swapaxes(0, 1)
    k, v, parts = k.swapaxes(0, 1), v.swapaxes(0, 1), []
    for start in range(0, time, band):
        rows, keys = slice(start, start + band), slice(start + band if triangular else None)
        queries = q[:, rows].reshape(kv_heads, -1, size)
        scores = jnp.einsum("hqd,hkd->hqk", queries, k[:, keys], preferred_element_type=wide)
        scores += jnp.where(seen[rows, keys], 0, -1e30).repeat(group, axis=0)[None]
        parts.append(jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores).astype(v.dtype), v[:, keys]))
    out = jnp.concatenate(parts, 1).reshape(kv_heads, time, group, size)
    return out.swapaxes(0, 1).reshape(time, heads, size)
