"""Letting a function see the dimensions that vmap adds, so that it can merge them.

A product that sums over a batch and a sequence makes the CPU compiler transpose its operand, and
a hand-written gradient would run once for each example. So a primitive absorbs each vmap as a
leading dimension.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching
from jaxtyping import Array

from zoo._kernels.primitives import new_primitive

Function = Callable[[Array, Array], Array]
_primitive = new_primitive("zoo_leading")


def with_vmap_dimensions(function: Function, x: Array, weight: Array) -> Array:
    """`function(x, weight)`, for a function that takes any leading dimensions of `x`."""
    if jax.sharding.get_abstract_mesh().manual_axes:  # there, a type says more than a shape
        return function(x, weight)
    return _primitive.bind(x, weight, function=function)


def _shape(x: Any, weight: Any, *, function: Function) -> Any:
    out = jax.eval_shape(function, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (x, weight)))
    return jax.core.ShapedArray(out.shape, out.dtype)


def _batch(operands: Any, dims: Any, *, function: Function) -> tuple[Array, int]:
    (x, weight), (x_dim, weight_dim) = operands, dims
    if weight_dim is not None:
        return jax.vmap(function, (x_dim, weight_dim))(x, weight), 0
    return with_vmap_dimensions(function, jnp.moveaxis(x, x_dim, 0), weight), 0


def _transpose(cotangent: Any, x: Any, weight: Any, *, function: Function) -> list[Any]:
    def pull_back(linear: Callable[[Array], Array], aval: Any) -> Array:
        _, backward = jax.vjp(linear, jnp.zeros(aval.shape, aval.dtype))
        return backward(ad.instantiate_zeros(cotangent))[0]

    if ad.is_undefined_primal(x):
        return [pull_back(lambda x: function(x, weight), x.aval), None]
    return [None, pull_back(lambda weight: function(x, weight), weight.aval)]


_primitive.def_abstract_eval(_shape)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_transposes[_primitive] = _transpose
