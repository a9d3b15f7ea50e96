"""Keeping less for the backward pass. Unless kernels are tuned, these only call the function."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from zoo._kernels.broadcast import widened
from zoo._kernels.leading import with_vmap_dimensions
from zoo._kernels.selector import current_form, is_tuned
from zoo._sharding import ambient_sizes

# In elements of the largest intermediate value: what a CPU's cache holds, and the size of batch
# from which staying in it is worth a second forward pass.
_CACHED, _LARGE = 2**20, 2**23

F = TypeVar("F", bound=Callable[..., Any])


def saving_only_products(function: F) -> F:
    """The backward pass computes elementwise work again, which is cheaper than storing it.

    An input that several products read is stored once.
    """
    return _checkpoint(function, jax.checkpoint_policies.dots_saveable)


def saving_only_inputs(function: F) -> F:
    """The backward pass computes every intermediate value again."""
    return _checkpoint(function, None)


def _checkpoint(function: F, policy: Any) -> F:
    if not is_tuned():
        return function
    # JAX caches a function's trace by its hash, which a bound method of a module may lack.
    return jax.checkpoint(lambda *args: function(*args), prevent_cse=False, policy=policy)  # type: ignore[return-value]


def per_example(function: Callable[[PyTree, Array], Array], layers: PyTree, x: Array) -> Array:
    """`function(layers, x)`, for a function that does not look at other examples.

    On one CPU device, a large batch goes through in groups that fit the cache, and only their
    inputs are saved. Across devices, each group would have collectives of its own.
    """
    if current_form() != "cpu" or ambient_sizes():
        return function(layers, x)
    arrays, rest = eqx.partition(layers, eqx.is_inexact_array)
    vector, unravel = ravel_pytree(arrays)
    dtype = vector.dtype  # widened, it sums the groups' gradients in float32
    equations = jax.make_jaxpr(lambda x: function(layers, x))(x).eqns
    sizes = (math.prod(out.aval.shape) for eqn in equations for out in eqn.outvars)  # type: ignore[attr-defined]
    shape, largest = x.shape, max(sizes, default=1)

    def over_batch(x: Array, vector: Array) -> Array:
        def one(x: Array) -> Array:
            return function(eqx.combine(unravel(vector.astype(dtype)), rest), x)

        leading, x = x.shape[: x.ndim - len(shape)], x.reshape(-1, *shape)
        if len(x) * largest < _LARGE:
            y = jax.vmap(one)(x)
        else:
            y = jax.lax.map(saving_only_inputs(one), x, batch_size=max(_CACHED // largest, 1))
        return y.reshape(*leading, *y.shape[1:])

    return with_vmap_dimensions(over_batch, x, widened(vector))
