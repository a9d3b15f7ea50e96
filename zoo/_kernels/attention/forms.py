"""Attention over queries, keys and values that are already projected."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from zoo._base import UsageError
from zoo._kernels.attention.blockwise import attend_blockwise, soft_capped
from zoo._kernels.attention.splash import attend_by_splash
from zoo._kernels.attention.visibility import Visibility
from zoo._kernels.broadcast import widened
from zoo._kernels.marks import kernel_named
from zoo._kernels.precision.products import as_operand
from zoo._kernels.recompute import saving_only_inputs
from zoo._kernels.selector import current_form, fused_kernels_allowed, platform
from zoo._sharding import ambient_sizes

Implementation = Literal["xla", "cudnn", "splash"] | None
Queries = Float[Array, "time heads size"]
Keys = Float[Array, "keys kv_heads size"]

FUSED = ("splash", "cudnn")
BLOCKWISE = "blockwise"
LONGEST_DENSE = 1024  # queries; beyond, the scores are never held whole


def check_implementation(implementation: object) -> None:
    if implementation not in (None, "xla", *FUSED):
        raise UsageError(
            f'implementation is {implementation!r}. Choose "splash" for TPUs, "cudnn" for NVIDIA '
            "GPUs, or None for the portable kernels."
        )


def is_fused(implementation: Implementation) -> bool:
    return implementation in FUSED and fused_kernels_allowed()


def attend(
    q: Queries,
    k: Keys,
    v: Keys,
    visibility: Visibility,
    implementation: Implementation = None,
    soft_cap: float | None = None,
) -> Queries:
    """Each query's mean of the values that it sees, weighted by softmax. With none, zeros."""
    dtype = jnp.result_type(q, k, v)
    q, k, v = (as_operand(x.astype(dtype)) for x in (q, k, v))
    return _attend(q, k, v, visibility, implementation, soft_cap).astype(dtype)


def _attend(
    q: Queries,
    k: Keys,
    v: Keys,
    visibility: Visibility,
    implementation: Implementation,
    soft_cap: float | None,
) -> Queries:
    form = current_form()
    if form == "reference":
        return attend_densely(q, k, v, visibility, soft_cap)
    if is_fused(implementation):
        return _fused(q, k, v, visibility, implementation, soft_cap)
    if implementation != "xla" and len(q) > LONGEST_DENSE:
        with kernel_named(BLOCKWISE):
            return attend_blockwise(q, k, v, visibility, soft_cap)
    if implementation != "xla" and form == "plain":
        return attend_densely(q, k, v, visibility, soft_cap)
    if implementation != "xla" and form == "cpu":
        with kernel_named("whole scores, in bands"):
            return _for_cpu(q, k, v, visibility, soft_cap)
    # JAX's function has no soft cap, and would round float64 scores to float32.
    if soft_cap is not None or q.dtype == jnp.float64:
        return attend_densely(q, k, v, visibility, soft_cap)
    with kernel_named("whole scores, by jax.nn.dot_product_attention"):
        return _dot_product_attention(q, k, v, visibility, "xla")


def attend_densely(
    q: Queries,
    k: Keys,
    v: Keys,
    visibility: Visibility,
    soft_cap: float | None = None,
    bias: Float[Array, "heads time keys"] | None = None,
    dropout: Callable[[Float[Array, "heads time keys"]], Array] | None = None,
) -> Queries:
    """The reference, which holds every score. It alone can add a bias to them, or drop some."""
    with kernel_named("whole scores"):
        seen = visibility.matrix(len(q), len(k))[None]
        k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        wide = jnp.promote_types(q.dtype, jnp.float32)
        scores = jnp.einsum("qhd,khd->hqk", q, k, preferred_element_type=wide) * q.shape[-1] ** -0.5
        scores = soft_capped(scores if bias is None else scores + bias, soft_cap)
        weights = softmax_over(seen, scores)
        weights = weights if dropout is None else dropout(weights)
        return jnp.einsum("hqk,khd->qhd", weights.astype(v.dtype), v)


def softmax_over(seen: Bool[Array, "*any keys"], scores: Float[Array, "*any keys"]) -> Array:
    """Zeros where nothing is seen. It is written out, since `jet` fails on `jax.nn.softmax`."""
    scores = jnp.where(seen, scores, -1e30)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores).max(-1, keepdims=True))
    return jnp.where(seen, weights / weights.sum(-1, keepdims=True), 0)


def _fused(
    q: Queries,
    k: Keys,
    v: Keys,
    visibility: Visibility,
    implementation: Implementation,
    soft_cap: float | None,
) -> Queries:
    if obstacle := _obstacle(implementation, q, k, soft_cap):
        raise UsageError(f'implementation="{implementation}" {obstacle}, or leave it out.')
    if implementation == "cudnn":
        with kernel_named("cuDNN"):
            return _dot_product_attention(q, k, v, visibility, "cudnn")
    with kernel_named("splash" if platform() == "tpu" else "splash, interpreted"):
        out = attend_by_splash(q, k, v, visibility, soft_cap)
    if visibility.segments is None:
        return out
    return _zero_where_blind(out, visibility.matrix(len(q), len(k)))


def _obstacle(implementation: Implementation, q: Queries, k: Keys, soft_cap: float | None) -> str:
    """Why a fused kernel cannot run, with the remedy; empty if it can."""
    if implementation == "splash":
        if q.dtype not in (jnp.float32, jnp.bfloat16):
            return f"cannot compute in {q.dtype}. Use bfloat16 or float32"
        if len(q) != len(k):
            return f"cannot attend from {len(q)} queries to {len(k)} keys. Use as many of each"
        return 'is for TPUs. On GPUs use "cudnn"' if platform() == "gpu" else ""
    if q.dtype not in (jnp.float16, jnp.bfloat16):
        return f"cannot compute in {q.dtype}. Use compute_dtype=bfloat16"
    if q.shape[-1] % 8 or q.shape[-1] > 256:
        return f"cannot take the head size {q.shape[-1]}. Use a multiple of 8, up to 256"
    if soft_cap is not None:
        return 'cannot apply a soft_cap. On TPUs use "splash"'
    return "" if platform() == "gpu" else 'needs an NVIDIA GPU. On TPUs use "splash"'


def _dot_product_attention(
    q: Queries, k: Keys, v: Keys, visibility: Visibility, implementation: Literal["xla", "cudnn"]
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


def _for_cpu(
    q: Queries, k: Keys, v: Keys, visibility: Visibility, soft_cap: float | None
) -> Queries:
    seen = visibility.matrix(len(q), len(k))
    if len(q) == 1 and "tensor" not in ambient_sizes():
        return _of_one_query(q, k, v, seen[0], soft_cap)
    triangular = visibility.pattern.causal and len(q) == len(k)
    bands = functools.partial(_in_bands, triangular=triangular, soft_cap=soft_cap)
    out = saving_only_inputs(bands)(q, k, v, seen)
    return out if visibility.segments is None else _zero_where_blind(out, seen)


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


def _zero_where_blind(out: Queries, seen: Bool[Array, "time keys"]) -> Queries:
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
