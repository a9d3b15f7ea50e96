"""What a branch passes through before it is added to the residual stream."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from zoo._base import UsageError
from zoo._kernels import expand_to_rank, widened
from zoo._sharding import param


class LayerScale(eqx.Module):
    """Multiplies each feature by a weight of its own.

    Args:
        dim: the size of the last dimension.
        initial: every weight's first value.
        dtype: of the weights; by default float32.
    """

    weight: Float[Array, " dim"] = param(ndim=1)
    tokenwise = True
    _is_elementwise = True

    def __init__(self, dim: int, initial: float = 1.0, dtype: Any = None):
        self.weight = jnp.full(dim, initial, dtype or float)

    def __call__(
        self, x: Float[Array, "*any dim"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*any dim"]:
        return (widened(x) * expand_to_rank(self.weight, x)).astype(x.dtype)


def dropped_at_random(branch: Array, rate: ArrayLike, key: PRNGKeyArray | None) -> Array:
    """Stochastic depth: zeros with the probability `rate`, and otherwise larger to make up."""
    if key is None:
        raise UsageError("In training, drop_path needs a key. Otherwise use eqx.nn.inference_mode.")
    kept = jax.random.bernoulli(key, 1 - jnp.asarray(rate))
    return jnp.where(kept, branch / (1 - rate), 0).astype(branch.dtype)
