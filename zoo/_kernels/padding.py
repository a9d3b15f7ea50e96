"""Padding an array to whole blocks."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def pad_to_multiple(x: Array, multiple: int, value: Any = 0, axis: int = 0) -> Array:
    """Appends `value` along an axis, until `multiple` divides its length."""
    length, widths = x.shape[axis], [(0, 0)] * x.ndim
    if length % multiple == 0:
        return x
    widths[axis] = (0, -length % multiple)
    padded = jnp.pad(x, widths)
    if value == 0:
        return padded
    # Not constant_values: where one split array is padded with two values, the compiler of
    # JAX 0.10 silently uses the first for both.
    index = jax.lax.broadcasted_iota(jnp.int32, padded.shape, axis)
    return jnp.where(index < length, padded, value)
