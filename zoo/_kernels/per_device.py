"""Running a kernel that the compiler cannot split by itself."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from zoo._sharding import ambient_sizes


def on_each_device(
    function: Callable[..., Array], in_specs: Any, out_spec: Any
) -> Callable[..., Array]:
    """`function` of each device's part of the arguments, on the mesh that is set, if any."""
    if not ambient_sizes():
        return function
    # Over every axis: a TPU's kernel takes no other way, and over only some, a sum in bfloat16
    # aborts the CPU compiler. Unchecked: Splash declares no types, and in a pipeline JAX gives
    # the experts' sort operands of unlike ones.
    axes = set(jax.sharding.get_abstract_mesh().auto_axes)
    split = jax.shard_map(
        function, in_specs=in_specs, out_specs=out_spec, axis_names=axes, check_vma=False
    )
    return jax.jit(split)
