"""Keeping less for the backward pass. Unless kernels are tuned, these only call the function."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import equinox as eqx
import jax
from jax.ad_checkpoint import checkpoint_name
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from zoo._base import UsageError
from zoo._kernels.broadcast import widened
from zoo._kernels.leading import with_vmap_dimensions
from zoo._kernels.selector import current_form, is_tuned, platform
from zoo._sharding import ambient_sizes

# In elements of the largest intermediate value: what a CPU's cache holds, and the size of batch
# from which staying in it is worth a second forward pass.
_CACHED, _LARGE = 2**20, 2**23

F = TypeVar("F", bound=Callable[..., Any])


Remat = bool | Literal["products", "offload"] | Callable[..., Any]
_INPUT = "zoo_layer_input"


def check_remat(remat: object) -> None:
    if not callable(remat) and remat not in (None, False, True, "products", "offload"):
        raise UsageError(
            f'remat is {remat!r}. Choose True, "products", "offload", or one of '
            "jax.checkpoint_policies."
        )


def rematerialised(layer: Callable[[PyTree, PyTree], Any], remat: Remat) -> Callable[..., Any]:
    """For the body of a scan, whose first argument is the layer's input."""
    policies = jax.checkpoint_policies
    if remat == "offload" and platform() != "cpu":  # where the host's memory is the device's
        policy = policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[],
            names_which_can_be_offloaded=[_INPUT],
            offload_src="device",
            offload_dst="pinned_host",
        )

        def named(x: PyTree, rest: PyTree) -> Any:
            return layer(checkpoint_name(x, _INPUT), rest)

        return jax.checkpoint(named, prevent_cse=False, policy=policy)
    chosen = remat if callable(remat) else _is_a_product if remat == "products" else None
    return jax.checkpoint(layer, prevent_cse=False, policy=chosen)


def _is_a_product(primitive: Any, *operands: Any, **settings: Any) -> bool:
    """With a weight. Those of attention have its heads for a batch, and grow with the length."""
    is_plain = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    return primitive.name == "zoo_grouped" or bool(is_plain(primitive, *operands, **settings))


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
