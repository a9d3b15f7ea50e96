"""Letting a function see the dimensions that vmap adds, so that it can merge them.

A product that sums over a batch and a sequence makes the CPU compiler transpose its operand, and
a hand-written gradient would run once for each example. So a primitive of ours absorbs each
vmap as a leading dimension. Differentiating or compiling it expands it into ordinary operations,
which keeps every order of transformations right.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

Function = Callable[[Array, Array], Array]
_primitive = core.Primitive("zoo_leading")


def with_leading(function: Function, x: Array, weight: Array) -> Array:
    """`function(x, weight)`, for a function that takes any leading dimensions of `x`."""
    if jax.sharding.get_abstract_mesh().manual_axes:  # there, a type says more than a shape
        return function(x, weight)
    return _primitive.bind(x, weight, function=function)


def _expand(x: Array, weight: Array, *, function: Function) -> Array:
    return function(x, weight)


def _shape(x: Any, weight: Any, *, function: Function) -> Any:
    out = jax.eval_shape(function, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (x, weight)))
    return jax.core.ShapedArray(out.shape, out.dtype)


def _mapped(arguments: Any, dims: Any, *, function: Function) -> tuple[Array, int]:
    if dims[1] is not None:
        return jax.vmap(function, tuple(dims))(*arguments), 0
    return with_leading(function, jnp.moveaxis(arguments[0], dims[0], 0), arguments[1]), 0


def _differentiated(primals: Any, tangents: Any, *, function: Function) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def of_moving(*values: Array) -> Array:
        return function(
            *(dict(enumerate(primals)) | dict(zip(moving, values, strict=True))).values()
        )

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transposed(cotangent: Any, *arguments: Any, function: Function) -> list[Any]:
    (linear,) = (i for i, x in enumerate(arguments) if ad.is_undefined_primal(x))
    blank = jnp.zeros(arguments[linear].aval.shape, arguments[linear].aval.dtype)
    of_one = (
        functools.partial(function, arguments[0]) if linear else lambda x: function(x, arguments[1])
    )
    (found,) = jax.vjp(of_one, blank)[1](ad.instantiate_zeros(cotangent))
    return [None, found] if linear else [found, None]


_primitive.def_impl(_expand)
_primitive.def_abstract_eval(_shape)
batching.primitive_batchers[_primitive] = _mapped
ad.primitive_jvps[_primitive] = _differentiated
ad.primitive_transposes[_primitive] = _transposed
mlir.register_lowering(_primitive, mlir.lower_fun(_expand, multiple_results=False))
