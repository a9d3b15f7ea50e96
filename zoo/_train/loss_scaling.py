"""Gradients in float16, which rounds everything under 3e-8 to zero."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

_FIRST_SCALE, _REDUCTION, _LAST_SCALE = 2.0**15, 8, 1.0


def scaled_gradient(
    objective: Callable[[PyTree], tuple[Array, Any]], params: PyTree
) -> tuple[PyTree, Any]:
    """As `jax.grad(objective, has_aux=True)(params)`, from a backward pass at a larger scale.

    If that overflows, it is repeated at a smaller one. So no step is skipped, and there is no
    scale to keep from one step to the next.
    """
    loss, backward, aux = jax.vjp(objective, params, has_aux=True)

    def attempt(carry: tuple[Array, Array, PyTree]) -> tuple[Array, Array, PyTree]:
        scale = carry[0]
        (grads,) = backward(scale.astype(loss.dtype))
        finite = jnp.stack([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]).all()
        grads = jax.tree.map(lambda g: (g / scale).astype(g.dtype), grads)
        return scale / _REDUCTION, finite, grads

    def overflowed(carry: tuple[Array, Array, PyTree]) -> Array:
        scale, finite, _ = carry
        return ~finite & (scale >= _LAST_SCALE)

    start = jnp.float32(_FIRST_SCALE), jnp.bool(False), jax.tree.map(jnp.zeros_like, params)
    return jax.lax.while_loop(overflowed, attempt, start)[2], aux
