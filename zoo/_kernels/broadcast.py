"""Using a small array at many positions of a larger one.

Its gradient is a sum over those positions, which JAX takes in the precision of the operation. In
bfloat16, a sum of like terms stops growing at 256 of them. So these work in at least float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo._sharding import left_to_the_compiler


def widened(x: Array) -> Array:
    return jnp.asarray(x, jnp.promote_types(x.dtype, jnp.float32))


def add_shared(x: Array, shared: Array) -> Array:
    """`x + shared`, where `shared` is broadcast, here or by a vmap."""
    return (widened(x) + widened(shared)).astype(jnp.result_type(x, shared))


def take_rows(table: Float[Array, "rows dim"], rows: Array, mode: str) -> Array:
    """Only the derivative is widened: a wide copy of the table would cost more than the rows."""
    # Under jit and vmap, JAX 0.12 fails on a NumPy array that goes straight to a custom_jvp.
    rows = jnp.copy(rows)
    return left_to_the_compiler(lambda *pair: _take_rows(*pair, mode), table, rows, split_as=rows)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _take_rows(table: Array, rows: Array, mode: str) -> Array:
    return jnp.take(table, rows, axis=0, mode=mode)


@_take_rows.defjvp
def _take_wide_rows(mode: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    table, rows = primals
    tangent = jnp.take(widened(tangents[0]), rows, axis=0, mode=mode, fill_value=0)
    return take_rows(table, rows, mode), tangent.astype(table.dtype)


def expand_to_rank(vector: Float[Array, " dim"], x: Array, axis: int = -1) -> Array:
    """`vector` at the rank of `x`, with size 1 in every dimension but `axis`.

    Broadcast to its shape, the gradient would be reduced over devices before the other
    dimensions were summed, which moves as many times more bytes.
    """
    return jnp.expand_dims(vector, [dim for dim in range(x.ndim) if dim != axis % x.ndim])


def add_bias(x: Array, bias: Float[Array, " dim"] | None, axis: int = -1) -> Array:
    return x if bias is None else add_shared(x, expand_to_rank(bias, x, axis))
