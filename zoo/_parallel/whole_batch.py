"""Reaching the whole batch from code that is being mapped over it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from zoo._parallel.batched import BATCH_AXIS


def over_batch(function: Callable[..., PyTree], *examples: PyTree) -> PyTree:
    """This example's row of `function(*batches)`. Neither direction moves or copies any data."""
    index = jax.lax.axis_index(BATCH_AXIS)
    return jax.tree.map(
        lambda x: _row(x, index), function(*jax.lax.all_gather(examples, BATCH_AXIS))
    )


@jax.custom_batching.custom_vmap
def _row(whole: Array, index: Array) -> Array:
    return whole[index]


@_row.def_vmap
def _rows(size: int, mapped: list[bool], whole: Array, index: Array) -> Any:
    """Mapped over the batch, the indexing is the identity, which the compiler could not tell."""
    if not mapped[1]:  # some vmap inside the batch's
        return _row(jnp.moveaxis(whole, 0, 1), index), True
    return whole[index, index] if mapped[0] else whole, True
