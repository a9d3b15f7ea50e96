"""Forms of a product and of attention that the CPU compiler runs much faster."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from zoo._parallel.leading import with_leading
from zoo._sharding.layout import count_of
from zoo._sharding.mesh import ambient_sizes
from zoo._sharding.split import BATCH_AXES

_FEW_ROWS = 64  # on a device


def on_cpu() -> bool:
    """Whether what is being traced is for CPUs: by the mesh's devices, if there is a mesh."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (jax.default_backend() if device is None else device.device_kind) == "cpu"


def _einsum(x: Array, weight: Array, dtype: Any) -> Array:
    return jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _weight_first(x: Array, weight: Array, dtype: Any) -> Array:
    """The right operand gets repacked, which costs more than the product of a few rows does.

    Without the barriers, the compiler would swap the operands back.
    """
    keep = jax.lax.optimization_barrier
    return keep(jnp.dot(weight, keep(x.T), preferred_element_type=dtype)).T


def _plain_derivative(dtype: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Going backward, the weight would have to be transposed to come first."""
    pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
    terms = [_einsum(*pair, dtype) for pair in pairs if SymbolicZero not in map(type, pair)]
    return _weight_first(*primals, dtype), sum(terms[1:], terms[0])


_weight_first.defjvp(_plain_derivative, symbolic_zeros=True)


@functools.cache
def _as_rows(dtype: Any, ways: int) -> Any:
    def product(x: Array, weight: Array) -> Array:
        rows = math.prod(x.shape[:-1])
        if rows == 1:  # four times faster than as a matrix of one row
            y = jnp.dot(weight, x.ravel(), preferred_element_type=dtype)
        elif len(x) % ways:  # merged, an uneven batch would not stay split
            y = _einsum(x, weight, dtype)
        elif rows <= _FEW_ROWS * ways:
            # Without the jit, JAX 0.12 fails on a NumPy constant under vmap of grad.
            y = jax.jit(_weight_first, static_argnums=2)(
                x.reshape(rows, x.shape[-1]), weight, dtype
            )
        else:
            y = _einsum(x.reshape(rows, x.shape[-1]), weight, dtype)
        return y.reshape(*x.shape[:-1], len(weight))

    return product


def project(
    x: Float[Array, "*any in"], weight: Float[Array, "out in"], dtype: Any = None
) -> Float[Array, "*any out"]:
    """`x @ weight.T`, in the weight's precision, with a result of `dtype`."""
    x, sizes = jnp.asarray(x, weight.dtype), ambient_sizes()
    if not on_cpu() or "context" in sizes or "pipeline" in sizes:  # those split a later dimension
        return _einsum(x, weight, dtype)
    return with_leading(_as_rows(dtype, count_of(BATCH_AXES, sizes)), x, weight)


def attend_in_bands(
    q: Float[Array, "time heads size"],
    k: Float[Array, "keys kv_heads size"],
    v: Float[Array, "keys kv_heads size"],
    seen: Bool[Array, "time keys"],
    triangular: bool,
) -> Float[Array, "time heads size"]:
    """If `triangular`, each band of queries leaves out the keys that come after it."""
    (time, heads, size), kv_heads = q.shape, k.shape[1]
    group, band = heads // kv_heads, max(-(-time // 4), 64) if triangular else time
    q = (q * size**-0.5).reshape(time, kv_heads, group, size).swapaxes(0, 1)
    k, v, parts = k.swapaxes(0, 1), v.swapaxes(0, 1), []
    for start in range(0, time, band):
        rows, keys = slice(start, start + band), slice(start + band if triangular else None)
        queries = q[:, rows].reshape(kv_heads, -1, size)
        scores = jnp.einsum(
            "hqd,hkd->hqk",
            queries,
            k[:, keys],
            preferred_element_type=jnp.promote_types(q.dtype, "f4"),
        )
        scores += jnp.where(seen[rows, keys], 0, -1e30).repeat(group, axis=0)[None]
        parts.append(jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores).astype(v.dtype), v[:, keys]))
    return (
        jnp.concatenate(parts, 1)
        .reshape(kv_heads, time, group, size)
        .swapaxes(0, 1)
        .reshape(time, heads, size)
    )
