"""Keeping less for the backward pass."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from zoo._parallel.cpu import on_cpu
from zoo._parallel.inspection import is_ours
from zoo._parallel.leading import with_leading
from zoo._sharding.mesh import ambient_sizes

# In elements of the largest intermediate value: what a CPU's cache holds, and the size of batch
# from which staying in it is worth a second forward pass.
_CACHED, _LARGE = 2**20, 2**23

F = TypeVar("F", bound=Callable[..., Any])


def saving_only_inputs(function: F, static_argnums: tuple[int, ...] = ()) -> F:
    """For a function whose intermediate values are cheaper to compute again than to store.

    Its result is not computed again, so a product at its end costs nothing more. An input that
    several products read is stored once.
    """
    return jax.checkpoint(function, prevent_cse=False, static_argnums=static_argnums)  # type: ignore[return-value]


def saving_inputs_of(*layers: Any) -> Callable[[F], F]:
    """`saving_only_inputs`, unless a layer is the user's: it might have side effects."""
    ours = all(layer is None or is_ours(layer) for layer in layers)
    return saving_only_inputs if ours else lambda function: function


def a_few_at_a_time(
    function: Callable[[PyTree, Array], Array], layers: PyTree, x: Array, largest: int
) -> Array:
    """`function(layers, x)` for one example, whose largest intermediate has `largest` elements.

    On one CPU device, a large batch goes through in groups that fit the cache, and only their
    inputs are saved. Across devices, each group would have collectives of its own.
    """
    arrays, rest = eqx.partition(layers, eqx.is_inexact_array)
    if not on_cpu() or ambient_sizes() or any(map(eqx.is_array, jax.tree.leaves(rest))):
        return function(layers, x)
    (vector, unravel), rank = ravel_pytree(arrays), x.ndim

    def over_batch(x: Array, vector: Array) -> Array:
        leading, whole = x.shape[: x.ndim - rank], eqx.combine(unravel(vector), rest)
        one, x = lambda x: function(whole, x), x.reshape(-1, *x.shape[x.ndim - rank :])
        if math.prod(leading) * largest < _LARGE:
            y = jax.vmap(one)(x)
        else:
            y = jax.lax.map(saving_only_inputs(one), x, batch_size=max(_CACHED // largest, 1))
        return y.reshape(*leading, *y.shape[1:])

    return with_leading(over_batch, x, vector)
