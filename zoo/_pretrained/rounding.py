"""What half precision does to a fine-tuning."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from zoo._sharding import to_host, weights_in


def cost_of_rounding(tuned: Any, base: Any, dtype: Any) -> str | None:
    """In a sentence, or None if nothing was learned or nothing is lost."""
    before = {leaf.path: leaf.value for leaf in weights_in(base)}
    pairs = [
        (leaf.value, before[leaf.path])
        for leaf in weights_in(tuned)
        if eqx.is_inexact_array(leaf.value) and not leaf.is_state
        if leaf.path in before and before[leaf.path] is not leaf.value
        if before[leaf.path].shape == leaf.shape
    ]
    sums = [to_host(_sums(*pair, jnp.dtype(dtype).name)) for pair in pairs]
    changed, undone, learned, error = sum(sums, np.zeros(4))
    if not changed or not error:
        return None
    return (
        f"In {jnp.dtype(dtype).name}, {undone / changed:.0%} of the changed weights go back to the "
        f"base's, and the rounding is {(error / learned) ** 0.5:.0%} of the size of what was "
        "learned. float32 keeps all of it."
    )


@jax.jit(static_argnums=2)
def _sums(new: Array, old: Array, dtype: str) -> Float[Array, " 4"]:
    def rounded(x: Array) -> Array:
        # A compiler may drop a cast there and back.
        return jax.lax.optimization_barrier(x.astype(dtype)).astype(jnp.float32)

    new, old = new.astype(jnp.float32), old.astype(jnp.float32)
    is_changed = new != old
    terms = is_changed, is_changed & (rounded(new) == rounded(old))
    errors = (new - old) ** 2, is_changed * (rounded(new) - new) ** 2
    return jnp.stack([x.sum(dtype=jnp.float32) for x in (*terms, *errors)])
