"""Reaching the whole batch from code that is being mapped over it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from zoo._parallel.batching import BATCH_AXIS


def over_batch(function: Callable[..., PyTree], *examples: PyTree) -> PyTree:
    """This example's row of `function(*batches)`. Neither direction moves or copies any data."""
    index = jax.lax.axis_index(BATCH_AXIS)
    return jax.tree.map(
        lambda x: _row(x, index), function(*jax.lax.all_gather(examples, BATCH_AXIS))
    )


def _row(whole: Array, index: Array) -> Array:
    return _primitive().bind(whole, index)


def _batch(operands: Any, dims: Any) -> tuple[Array, int]:
    """Mapped over the batch, the indexing is the identity, which the compiler could not tell."""
    (whole, index), (whole_dim, index_dim) = operands, dims
    if index_dim is None:  # some vmap inside the batch's
        return _row(jnp.moveaxis(whole, whole_dim, 1), index), 0
    return whole if whole_dim is None else jnp.moveaxis(whole, whole_dim, 0)[index, index], 0


def _transpose(cotangent: Array, whole: Any, index: Array) -> list[Array | None]:
    """Only for a gradient that is taken inside the batch, where each example has its own."""
    return [
        jnp.zeros(whole.aval.shape, whole.aval.dtype)
        .at[index]
        .set(ad.instantiate_zeros(cotangent)),
        None,
    ]


def _index(whole: Array, index: Array) -> Array:
    return whole[index]


@functools.cache
def _primitive() -> core.Primitive:
    """Made on first use, as the kernels' are."""
    primitive = core.Primitive("zoo_row")
    primitive.def_impl(_index)
    primitive.def_abstract_eval(lambda whole, _: jax.core.ShapedArray(whole.shape[1:], whole.dtype))
    mlir.register_lowering(primitive, mlir.lower_fun(_index, multiple_results=False))
    batching.primitive_batchers[primitive] = _batch
    ad.defjvp(primitive, lambda tangent, whole, index: _row(tangent, index), None)
    ad.primitive_transposes[primitive] = _transpose
    return primitive
