"""Letting a function see the dimensions that vmap adds, so that it can merge them.

A product that sums over a batch and a sequence makes the CPU compiler transpose its operand, a
hand-written gradient would run once for each example, and experts would sort each example's tokens
alone. So a primitive absorbs each vmap as a leading dimension.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching
from jaxtyping import Array, PyTree

from zoo._kernels.primitives import new_primitive, varying_axes
from zoo._kernels.selector import Form, current_form, using
from zoo._sharding import STAGE_AXIS

Function = Callable[[PyTree, PyTree], Array]


@dataclasses.dataclass(frozen=True)
class _Flat:
    """A function of two trees, as one of their arrays. The first `inputs` are the first tree's."""

    function: Function
    structure: Any
    inputs: int
    form: Form  # it may be expanded only when the program is lowered, outside the caller's context

    def __call__(self, *operands: Array) -> Array:
        with using(self.form):
            return self.function(*jax.tree.unflatten(self.structure, operands))


def with_vmap_dimensions(function: Function, inputs: PyTree, weights: PyTree) -> Array:
    """`function(inputs, weights)`, for a function that takes any leading dimensions of `inputs`."""
    operands, structure = jax.tree.flatten((inputs, weights))
    if any(map(varying_axes, operands)):  # in a user's shard_map, a type says more than a shape
        return function(inputs, weights)
    flat = _Flat(function, structure, len(jax.tree.leaves(inputs)), current_form())
    return _primitive().bind(*operands, function=flat)


def _shape(*avals: Any, function: _Flat) -> Any:
    out = jax.eval_shape(function, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals))
    return jax.core.ShapedArray(out.shape, out.dtype)


def _batch(axis: Any, operands: Any, dims: Any, *, function: _Flat) -> tuple[Array, int | None]:
    count = function.inputs
    if all(dim is None for dim in dims):
        return _primitive().bind(*operands, function=function), None
    if axis.name == STAGE_AXIS:  # any shard_map inside must keep each stage on its own devices
        return jax.vmap(function, tuple(dims), spmd_axis_name="pipeline")(*operands), 0
    if any(dim is not None for dim in dims[count:]) or jax.export.is_symbolic_dim(axis.size):
        return jax.vmap(function, tuple(dims))(*operands), 0
    inputs = [
        jnp.broadcast_to(x, (axis.size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands[:count], dims[:count], strict=True)
    ]
    return _primitive().bind(*inputs, *operands[count:], function=function), 0


def _transpose(cotangent: Any, *operands: Any, function: _Flat) -> list[Any]:
    (at,) = (i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand))

    def linear(x: Array) -> Array:
        return function(*operands[:at], x, *operands[at + 1 :])

    _, backward = jax.vjp(linear, jnp.zeros(operands[at].aval.shape, operands[at].aval.dtype))
    (gradient,) = backward(ad.instantiate_zeros(cotangent))
    return [gradient if i == at else None for i in range(len(operands))]


@functools.cache
def _primitive() -> core.Primitive:
    primitive = new_primitive("zoo_leading")
    primitive.def_abstract_eval(_shape)
    batching.fancy_primitive_batchers[primitive] = _batch
    ad.primitive_transposes[primitive] = _transpose
    return primitive
