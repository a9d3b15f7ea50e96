"""A sum over rows, a chunk at a time, that keeps nothing of a chunk for the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

Total = Callable[[Array, Array, PyTree], Float[Array, ""]]


def sum_in_chunks(
    total: Total, weight: Array, x: Float[Array, "groups rows *rest"], data: PyTree, most: int
) -> Float[Array, ""]:
    """`total(weight, x, data)`, from chunks of at most `most` rows of `x` and `data`.

    Rows of zeros must add nothing. Each chunk is differentiated while it is at hand, so unlike
    rematerialisation this repeats no work.
    """
    groups, rows = x.shape[:2]
    if (count := -(-rows // most)) == 1:
        return total(weight, x, data)

    def cut(a: Array) -> Array:
        a = jnp.pad(a, [(0, 0), (0, -rows % count), *[(0, 0)] * (a.ndim - 2)])
        return a.reshape(groups, count, -1, *a.shape[2:]).swapaxes(0, 1)

    return _summed(total, weight, *jax.tree.map(cut, (x, data)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed(total: Total, weight: Array, x: Array, data: PyTree) -> Array:
    return jax.lax.map(lambda chunk: total(weight, *chunk), (x, data)).sum()


@_summed.defjvp
def _with_derivative(total: Total, primals: Any, tangents: Any) -> tuple[Array, Array]:
    weight, x, data = primals

    def add(d_weight: Array, chunk: Any) -> tuple[Array, Any]:
        value, (more, d_x) = jax.value_and_grad(total, (0, 1))(weight, *chunk)
        return d_weight + more.astype(d_weight.dtype), (value, d_x)

    wide = jnp.promote_types(weight.dtype, jnp.float32)
    d_weight, each = jax.lax.scan(add, jnp.zeros_like(weight, wide), (x, data))
    values, d_x = each
    slope = sum(
        (d.astype(wide) * t.astype(wide)).sum()
        for d, t in zip((d_weight, d_x), tangents[:2], strict=True)
    )
    return values.sum(), jnp.asarray(slope, values.dtype)
