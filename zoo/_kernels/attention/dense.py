"""Attention that holds every score: the reference, and the forms for CPUs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from zoo._kernels.attention.blockwise import soft_capped
from zoo._kernels.attention.visibility import Visibility
from zoo._kernels.broadcast import widened
from zoo._kernels.marks import kernel_named
from zoo._kernels.recompute import saving_only_inputs
from zoo._sharding import ambient_sizes

Queries = Float[Array, "time heads size"]
Keys = Float[Array, "keys kv_heads size"]


def attend_densely(
    q: Queries,
    k: Keys,
    v: Keys,
    visibility: Visibility,
    soft_cap: float | None = None,
    bias: Float[Array, "heads time keys"] | None = None,
    dropout: Callable[[Float[Array, "heads time keys"]], Array] | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Queries:
    """The reference, which holds every score. It alone can add a bias to them, or drop some."""
    with kernel_named("whole scores"):
        seen = visibility.matrix(len(q), len(k))[None]
        k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        wide = jnp.promote_types(q.dtype, jnp.float32)
        scores = jnp.einsum("qhd,khd->hqk", q, k, preferred_element_type=wide) * q.shape[-1] ** -0.5
        scores = soft_capped(scores if bias is None else scores + bias, soft_cap)
        weights = softmax_over(seen, scores, None if sinks is None else sinks[:, None, None])
        weights = weights if dropout is None else dropout(weights)
        return jnp.einsum("hqk,khd->qhd", weights.astype(v.dtype), v)


def softmax_over(
    seen: Bool[Array, "*any keys"],
    scores: Float[Array, "*any keys"],
    sinks: Float[Array, "*any 1"] | None = None,
) -> Array:
    """Zeros where nothing is seen. It is written out, since `jet` fails on `jax.nn.softmax`."""
    scores = jnp.where(seen, scores, -1e30)
    most = jax.lax.stop_gradient(scores).max(-1, keepdims=True)
    if sinks is not None:
        most = jnp.maximum(most, jax.lax.stop_gradient(sinks))
    weights = jnp.exp(scores - most)
    total = weights.sum(-1, keepdims=True)
    if sinks is not None:
        total += jnp.exp(sinks - most)
    return jnp.where(seen, weights / total, 0)


def attend_on_cpus(
    q: Queries, k: Keys, v: Keys, visibility: Visibility, soft_cap: float | None
) -> Queries:
    seen = visibility.matrix(len(q), len(k))
    if len(q) == 1 and "tensor" not in ambient_sizes():
        return _of_one_query(q, k, v, seen[0], soft_cap)
    triangular = visibility.pattern.causal and len(q) == len(k)
    bands = functools.partial(_in_bands, triangular=triangular, soft_cap=soft_cap)
    out = saving_only_inputs(bands)(q, k, v, seen)
    return out if visibility.segments is None else zero_where_blind(out, seen)


def _of_one_query(
    q: Queries, k: Keys, v: Keys, seen: Bool[Array, " keys"], soft_cap: float | None
) -> Queries:
    """Each head's query meets all heads' keys, with zeros for the others'.

    That is more arithmetic, but a product by heads would first transpose the whole cache.
    """
    (_, heads, size), (keys, kv_heads, _) = q.shape, k.shape
    is_own = (jnp.arange(heads)[:, None] * kv_heads // heads == jnp.arange(kv_heads)[None])[
        ..., None
    ]
    k, v = jax.lax.optimization_barrier((k, v))  # or a cache is copied, to be written in two shapes
    spread = jnp.where(is_own, q[0, :, None], 0).reshape(heads, -1)
    wide = jnp.promote_types(q.dtype, jnp.float32)
    scores = jnp.dot(k.reshape(keys, -1), spread.T, preferred_element_type=wide) * size**-0.5
    weights = softmax_over(seen[None], soft_capped(scores.T, soft_cap))
    out = (weights.astype(v.dtype) @ v.reshape(keys, -1)).reshape(heads, kv_heads, -1)
    return jnp.where(is_own, out, 0).sum(1)[None]


def zero_where_blind(out: Queries, seen: Bool[Array, "time keys"]) -> Queries:
    return jnp.where(seen.any(-1)[:, None, None], out, 0)


def _in_bands(
    q: Queries,
    k: Keys,
    v: Keys,
    seen: Bool[Array, "time keys"],
    triangular: bool,
    soft_cap: float | None,
) -> Queries:
    """If `triangular`, each band of queries leaves out the keys that come after it."""
    (time, heads, size), kv_heads = q.shape, k.shape[1]
    group, wide = heads // kv_heads, jnp.promote_types(q.dtype, jnp.float32)
    band = max(-(-time // 4), 64) if triangular else time
    q = (widened(q) * size**-0.5).astype(q.dtype)  # bfloat16 would round the factor itself
    q = q.reshape(time, kv_heads, group, size).swapaxes(0, 1)
    k, v, parts = k.swapaxes(0, 1), v.swapaxes(0, 1), []
    for start in range(0, time, band):
        rows, keys = slice(start, start + band), slice(start + band if triangular else None)
        queries = q[:, rows].reshape(kv_heads, -1, size)
        scores = jnp.einsum("hqd,hkd->hqk", queries, k[:, keys], preferred_element_type=wide)
        scores = soft_capped(scores, soft_cap)
        scores += jnp.where(seen[rows, keys], 0, -1e30).repeat(group, axis=0)[None]
        parts.append(jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores).astype(v.dtype), v[:, keys]))
    out = jnp.concatenate(parts, 1).reshape(kv_heads, time, group, size)
    return out.swapaxes(0, 1).reshape(time, heads, size)
