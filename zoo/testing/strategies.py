"""Hypothesis strategies for meshes, splits, sizes, dtypes and optimizers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from zoo._sharding.mesh import factorings, mesh_from
from zoo._sharding.split import AXES, REPLICATED, Split

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError("zoo.testing.strategies needs Hypothesis: pip install hypothesis") from error

__all__ = ["dtypes", "meshes", "optimizers", "sizes", "splits"]


def meshes(
    min_devices: int = 1, max_devices: int = 8, axes: Sequence[str] = AXES
) -> st.SearchStrategy[Mesh]:
    """Meshes of `min_devices` to `max_devices` devices, shared among `axes` in any way."""

    def choices() -> st.SearchStrategy[Mesh]:  # deferred: listing devices starts JAX
        counts = range(min_devices, min(max_devices, jax.device_count()) + 1)
        sizes = st.sampled_from(counts[::-1]).flatmap(
            lambda n: st.sampled_from(factorings(n, axes))
        )
        return sizes.map(mesh_from)

    return st.deferred(choices)


def splits(ndim: int = 2) -> st.SearchStrategy[Split]:
    """Splits of a weight of rank `ndim`: over tensor on any one dimension, or replicated."""
    tensor = [Split(*("tensor" if i == dim else None for i in range(ndim))) for dim in range(ndim)]
    return st.sampled_from([*tensor, REPLICATED])


def sizes(max_size: int = 48) -> st.SearchStrategy[int]:
    """Sizes up to `max_size`: ones that many meshes divide, and awkward ones."""
    divisible = [n for n in (24, 48, 12, 16, 8, 6, 4, 2, 1) if n <= max_size]
    return st.sampled_from(divisible) | st.integers(1, max_size)


def dtypes() -> st.SearchStrategy[Any]:
    """The floating-point types that models compute in."""
    return st.sampled_from([jnp.float32, jnp.bfloat16])


def optimizers() -> st.SearchStrategy[optax.GradientTransformation]:
    """Optimizers with no state, state shaped like the weights, factored state and global norms."""
    makers = {
        "sgd": lambda: optax.sgd(0.1),
        "momentum": lambda: optax.sgd(0.1, momentum=0.9, nesterov=True),
        "adamw": lambda: optax.adamw(1e-2),
        "clipped adam": lambda: optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-2)),
        "adafactor": lambda: optax.adafactor(1e-2, min_dim_size_to_factor=4),
        "lamb": lambda: optax.lamb(1e-2),
    }
    return st.sampled_from(list(makers)).map(lambda name: makers[name]())
