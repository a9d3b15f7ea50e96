"""Means over the items that count."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from zoo._base import UsageError


def mean_over(values: Float[Array, "*any"], counted: Bool[Array, "*any"]) -> Float[Array, ""]:
    return jnp.where(counted, values, 0).sum() / jnp.maximum(counted.sum(), 1)


def counted_by(mask: Any, shape: tuple[int, ...], name: str = "mask") -> Bool[Array, "*any"]:
    """A mask at the items' shape. It may lack their last dimensions, or have size 1 in any."""
    if mask is None:
        return jnp.ones(shape, bool)
    mask = jnp.asarray(mask).astype(bool)
    if mask.shape == (*shape, 1):
        return mask[..., 0]
    full = mask.shape + (1,) * (len(shape) - mask.ndim)
    if len(full) > len(shape) or any(a not in (1, b) for a, b in zip(full, shape, strict=True)):
        raise UsageError(
            f"The {name} has shape {mask.shape}, but is for items of shape {shape}. Give it that "
            "shape, or its first dimensions."
        )
    return jnp.broadcast_to(mask.reshape(full), shape)


def not_a_mask(mask: Any, name: str = "mask") -> dict[str, Any]:
    """A refusal of weights in the place of a mask, which would count as 1."""
    if mask is None or not jnp.issubdtype(jnp.result_type(mask), jnp.floating):
        return {}
    message = f"its {name} has other values than 0 and 1. For weights, write a loss of your own."
    return {message: ((mask != 0) & (mask != 1)).any()}


def out_of_range(
    ids: Int[Array, "*any"], counted: Bool[Array, "*any"], count: int, noun: str
) -> dict[str, Any]:
    """A refusal, for `Loss.refusals`."""
    message = (
        f"it has a {noun} outside 0 to {count - 1}, which is all that the model has. Check that "
        "the data was made for this model, and that padding is masked."
    )
    return {message: (counted & ((ids < 0) | (ids >= count))).any()}
