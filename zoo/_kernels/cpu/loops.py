"""What loops cost: over a stack's layers, and over training steps."""

from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from zoo._kernels.selector import current_form, platform
from zoo._sharding import arrays_in, shard_shape, with_arrays

T = TypeVar("T")


class StepLoop(NamedTuple):
    """Which steps gain from running many in one dispatch."""

    elements: int  # of the state; with more, a step takes far longer than its dispatch
    convolutions: bool  # in a loop, most of them lose their fast CPU kernel


def step_loop(devices: int) -> StepLoop:
    if platform() == "cpu":
        return StepLoop(2**23, convolutions=False)
    return StepLoop(2**30 * devices, convolutions=True)


def before_update(weights_and_gradients: T) -> T:
    """Otherwise the CPU compiler copies each weight that the backward pass still reads."""
    if current_form() == "cpu":
        return jax.lax.optimization_barrier(weights_and_gradients)
    return weights_and_gradients


def unstack_for_decoding(layers: PyTree, tokens: int) -> list[PyTree] | None:
    """Each of the stacked layers, sharing their memory; or None where a scan is as good.

    On a CPU, a scan copies each layer for each token, so a long run is worth unrolling.
    """
    arrays = arrays_in(layers)
    if current_form() != "cpu" or tokens < 16:
        return None
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        return None
    if any(shard_shape(x)[0] < len(x) for x in arrays):  # as under `pipeline`
        return None
    return [with_arrays(layers, list(row)) for row in zip(*map(_views, arrays), strict=True)]


def _views(x: Any) -> list[Any]:
    """`list(x)` for an array on CPUs that is whole along its first axis, sharing its memory."""
    if not isinstance(getattr(x, "sharding", None), NamedSharding):
        return [jax.device_put(row, may_alias=True) for row in np.asarray(x)]
    sharding = x.sharding.update(spec=PartitionSpec(*x.sharding.spec[1:]))
    shards = [np.asarray(shard.data) for shard in x.addressable_shards]
    devices = [shard.device for shard in x.addressable_shards]
    return [
        jax.make_array_from_single_device_arrays(
            x.shape[1:], sharding, jax.device_put(list(rows), devices, may_alias=True)
        )
        for rows in zip(*shards, strict=True)
    ]
