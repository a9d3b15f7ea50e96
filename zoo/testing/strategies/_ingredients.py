"""Strategies for meshes, splits, sizes, dtypes and optimizers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from hypothesis import strategies as st
from jax.sharding import Mesh

from zoo._sharding import AXES, REPLICATED, Split, factorings, mesh_from

# With no state, state shaped like the weights, factored state, and norms over whole arrays.
OPTIMIZERS = [
    "optax.sgd(0.1)",
    "optax.sgd(0.1, momentum=0.9, nesterov=True)",
    "optax.adamw(1e-2)",
    "optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-2))",
    "optax.adafactor(1e-2, min_dim_size_to_factor=4)",
    "optax.lamb(1e-2)",
]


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


def sizes(max_size: int = 48, *, mesh: Mesh | None = None) -> st.SearchStrategy[int]:
    """Sizes of layers or batches: mostly ones that divide, and some awkward ones.

    Args:
        max_size: the largest.
        mesh: if given, most sizes are multiples of each of its axes. Otherwise they are ones that
            many meshes divide.
    """
    if mesh is None:
        divisible = [n for n in (24, 48, 12, 16, 8, 6, 4, 2, 1) if n <= max_size]
        return st.sampled_from(divisible) | st.integers(1, max_size)
    multiple = math.lcm(*mesh.shape.values())
    multiples = st.integers(1, max(max_size // multiple, 1)).map(lambda n: n * multiple)
    return rarely().flatmap(lambda awkward: st.integers(1, max_size) if awkward else multiples)


def rarely() -> st.SearchStrategy[bool]:
    """True about one time in five. It shrinks to False."""
    return st.sampled_from(range(5)).map(lambda n: n == 4)


def dtypes() -> st.SearchStrategy[Any]:
    """The floating-point types that models compute in."""
    return st.sampled_from([jnp.float32, jnp.bfloat16])


def optimizers() -> st.SearchStrategy[optax.GradientTransformation]:
    """Optimizers with no state, state shaped like the weights, factored state and global norms."""
    return st.sampled_from(OPTIMIZERS).map(lambda code: eval(code, {"optax": optax}))
