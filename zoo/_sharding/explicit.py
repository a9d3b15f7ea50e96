"""Computing under a mesh with Explicit axes, where an array's type says how it is split."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array


def left_to_the_compiler(
    function: Callable[..., Array], *arguments: Any, split_as: Array | None = None
) -> Array:
    """`function(*arguments)`, for one whose split JAX cannot infer, such as a gather.

    The result's leading dimensions are split as `split_as` is. Without that, it is whole.
    """
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return function(*arguments)
    spec = PartitionSpec() if split_as is None else jax.typeof(split_as).sharding.spec
    return jax.sharding.auto_axes(function, out_sharding=spec)(*arguments)
