"""Matrix products, in the way that suits a CPU and the number of rows."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from zoo._kernels.leading import Function, with_vmap_dimensions
from zoo._sharding import BATCH_AXES, ambient_sizes, count_of

_FEW_ROWS = 64  # on a device
# A CPU computes in float32 whatever is asked, but asked for more, JAX 0.12.2 takes a slower kernel.
_NATIVE = jax.lax.Precision.DEFAULT


def _reference(x: Array, weight: Array, dtype: Any) -> Array:
    return jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=dtype)


def project_on_cpus(x: Array, weight: Array, dtype: Any) -> Array:
    """Merges the batch and the sequence into the rows of one matrix."""
    sizes = ambient_sizes()
    if "context" in sizes or "pipeline" in sizes:  # those split a later dimension
        return _reference(x, weight, dtype)
    return with_vmap_dimensions(_product_of_rows(dtype, count_of(BATCH_AXES, sizes)), x, weight)


@functools.cache
def _product_of_rows(dtype: Any, batch_shards: int) -> Function:
    def product(x: Array, weight: Array) -> Array:
        rows = math.prod(x.shape[:-1])
        if rows == 1:
            y = _times_vector(weight, x.ravel(), dtype)
        elif len(x) % batch_shards:  # merged, an uneven batch would not stay split
            y = _reference(x, weight, dtype)
        elif rows <= _FEW_ROWS * batch_shards:
            # Without the jit, JAX 0.12 fails on a NumPy constant under vmap of grad.
            weight_first = jax.jit(_weight_first, static_argnums=2)
            y = weight_first(x.reshape(rows, x.shape[-1]), weight, dtype)
        else:
            y = _reference(x.reshape(rows, x.shape[-1]), weight, dtype)
        return y.reshape(*x.shape[:-1], len(weight))

    return product


def _times_vector(weight: Array, x: Float[Array, " in"], dtype: Any) -> Float[Array, " out"]:
    if weight.dtype != jnp.bfloat16:  # four times faster than as a matrix of one row
        return jnp.dot(weight, x, precision=_NATIVE, preferred_element_type=dtype)
    # For one row, the compiler would first copy the weight into float32. For two, it reads it once.
    y = jax.jit(_weight_first, static_argnums=2)(jnp.stack([x, x]), weight, jnp.float32)
    return y[0].astype(dtype or weight.dtype)


def times_transposed(x: Float[Array, "rows in"], weight: Array, dtype: Any) -> Array:
    """`x @ weight.T` on one device, in the way that suits a CPU and the number of rows."""
    return _product_of_rows(dtype, 1)(x, weight)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _weight_first(x: Array, weight: Array, dtype: Any) -> Array:
    """The right operand gets repacked, which costs more than the product of a few rows does.

    Without the barriers, the compiler would swap the operands back.
    """
    barrier = jax.lax.optimization_barrier
    return barrier(jnp.dot(weight, barrier(x.T), precision=_NATIVE, preferred_element_type=dtype)).T


def _weight_first_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Going backward, the weight would have to be transposed to come first."""
    (x, weight), (d_x, d_weight) = primals, tangents
    terms = []
    if not isinstance(d_x, SymbolicZero):
        terms.append(_reference(d_x, weight, dtype))
    if not isinstance(d_weight, SymbolicZero):
        terms.append(_reference(x, d_weight, dtype))
    return _weight_first(x, weight, dtype), functools.reduce(jnp.add, terms)


_weight_first.defjvp(_weight_first_jvp, symbolic_zeros=True)
