"""Sending tokens to the devices that hold their experts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from zoo._parallel.batched import is_mapped
from zoo._parallel.whole_batch import over_batch
from zoo._sharding.batch import batch_axes
from zoo._sharding.constraints import constrain_spec
from zoo._sharding.layout import count_of
from zoo._sharding.mesh import ambient_sizes

Slots = Float[Array, "experts slots dim"]


def experts_are_split(count: int) -> bool:
    devices = ambient_sizes().get("expert", 1)
    return devices > 1 and count % devices == 0


def dispatch_to_experts(function: Callable[[Slots], Slots], slots: Slots) -> Slots:
    """`function(slots)`, where the experts are.

    The `expert` axis splits the batch before and after, and the experts in between. Each change
    is an all-to-all.
    """
    if not experts_are_split(len(slots)) or not is_mapped():
        return function(slots)
    sizes = ambient_sizes()
    rows, along = batch_axes(sizes), "context" if "context" in sizes else None
    home = PartitionSpec(rows, None, along, None)
    away = PartitionSpec(
        tuple(axis for axis in rows if axis != "expert") or None, "expert", along, None
    )

    def exchange(batch: Float[Array, "batch experts slots dim"]) -> Array:
        size = len(batch)  # padded, since an uneven exchange compiles to a gather
        batch = jnp.pad(batch, [(0, -size % count_of(rows, sizes)), (0, 0), (0, 0), (0, 0)])
        results = jax.vmap(function)(constrain_spec(constrain_spec(batch, home), away))
        return constrain_spec(constrain_spec(results, away), home)[:size]

    return over_batch(exchange, slots)
