"""Products with a quantised weight."""

import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo._kernels.broadcast import expand_to_rank, widened
from zoo._kernels.leading import with_vmap_dimensions
from zoo._kernels.precision.products import as_operand
from zoo._kernels.selector import current_form
from zoo._sharding import ambient_sizes

if TYPE_CHECKING:
    from zoo._kernels.quantized.weight import Quantized

LARGEST = 127  # of the integers
_FEW_ROWS = 32
_DIGITS, _BASE = 3, 254  # which hold 24 bits, as float32 does
_MOST_INPUTS = 2**31 // 128**2  # whose sum fits in 32 bits


def project_quantized(
    x: Float[Array, "*any in"], weight: "Quantized", dtype: Any
) -> Float[Array, "*any out"]:
    """`x @ weight.T`, with a result of `dtype`."""
    if current_form() == "cpu" and not ambient_sizes() and x.dtype != jnp.float64:
        sums = with_vmap_dimensions(_on_one_cpu, as_operand(x), weight)
    else:
        sums = _times_integers(as_operand(x), weight)
    factors = widened(weight.scales) * (1 / LARGEST)
    return (sums * expand_to_rank(factors, sums)).astype(dtype)


@functools.partial(jax.checkpoint, prevent_cse=False)  # or the backward pass keeps the floats
def _times_integers(x: Array, weight: "Quantized") -> Float[Array, "*any out"]:
    wide = jnp.promote_types(x.dtype, jnp.float32)
    integers = weight.unpacked().astype(x.dtype)
    return jnp.einsum("...i,oi->...o", x, integers, preferred_element_type=wide)


def _on_one_cpu(x: Array, weight: "Quantized") -> Array:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    is_few = len(rows) <= _FEW_ROWS and x.shape[-1] < _MOST_INPUTS
    return (_in_digits if is_few else _times_integers)(rows, weight).reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def _in_digits(x: Float[Array, "rows in"], weight: "Quantized") -> Float[Array, "rows out"]:
    """A CPU would first widen the whole weight. So `x` becomes three rows of integers instead."""
    x = widened(x)
    unit = jnp.abs(x).max(-1, keepdims=True) / LARGEST
    rest, digits = x / jnp.where(unit == 0, 1, unit), []
    for _ in range(_DIGITS):
        digits.append(jnp.round(rest))
        rest = (rest - digits[-1]) * _BASE
    inputs = jnp.concatenate(digits).astype(jnp.int8)

    def product(inputs: Array, integers: Array) -> Array:
        inputs, integers = (a.reshape(len(a), -1) for a in (inputs, integers))
        return jnp.einsum("ri,oi->ro", inputs, integers, preferred_element_type=jnp.int32)

    if weight.steps is None:
        sums = product(inputs, weight.integers)
    else:
        grouped = inputs.reshape(len(inputs), -1, 2, weight.group // 2)
        first, second = jax.lax.optimization_barrier(weight.halves())
        sums = product(grouped[:, :, 0], first) + product(grouped[:, :, 1], second)
    places = sums.reshape(_DIGITS, len(x), -1).astype(x.dtype)
    return unit * sum(place * _BASE**-i for i, place in enumerate(places))


@_in_digits.defjvp
def _digits_and_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _in_digits(*primals), _times_integers(tangents[0], primals[1])
