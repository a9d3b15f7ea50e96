"""Constraints for use inside layers. Without a mesh they do nothing."""

from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Shaped

from zoo._sharding.annotations import weights_in
from zoo._sharding.layouts import Groups, resolve, to_spec, with_arrays
from zoo._sharding.mesh import ambient_sizes
from zoo._sharding.split import Split, check_split, rank_error

T = TypeVar("T")


def constrain_to(x: Shaped[Array, "*shape"], groups: Groups) -> Shaped[Array, "*shape"]:
    """Fixes the last dimensions of `x`, leaving earlier ones to the compiler."""
    free: list[Any] = [PartitionSpec.UNCONSTRAINED] * (x.ndim - len(groups))
    return constrain_spec(x, PartitionSpec(*free, *(group or None for group in groups)))


def constrain_spec(x: Shaped[Array, "*shape"], spec: PartitionSpec) -> Shaped[Array, "*shape"]:
    # Only a compiled program can leave dimensions open, and vmap adds such a dimension.
    return _constrained(x, spec)


_constrained = jax.jit(jax.lax.with_sharding_constraint, static_argnums=1, inline=True)


def constrain(x: Shaped[Array, "*shape"], split: Split) -> Shaped[Array, "*shape"]:
    """Splits one array over the mesh that `jax.set_mesh` set.

    Args:
        x: the array.
        split: describes its last dimensions; the compiler decides any before them. A dimension
            that does not divide is left whole.
    """
    if len(check_split(split, "The second argument of zoo.constrain").axes) > x.ndim:
        raise rank_error("The array", x.shape, split)
    if not (sizes := ambient_sizes()):
        return x
    return constrain_to(x, resolve(split, x.shape, sizes)[0][-len(split.axes) :])


def constrain_sequence(
    x: Shaped[Array, "time *rest"], axes: tuple[str, ...] = ("context",)
) -> Shaped[Array, "time *rest"]:
    """Splits the first dimension, evenly or not, and leaves the others to the compiler."""
    if not (present := tuple(axis for axis in axes if axis in ambient_sizes())):
        return x
    free: list[Any] = [PartitionSpec.UNCONSTRAINED] * (x.ndim - 1)
    return constrain_spec(x, PartitionSpec(present, *free))


def gathered(module: T) -> T:
    """A module with its weights as they are computed with: split as annotated, whole over fsdp.

    Left to itself, XLA gathers a small batch instead of the weights. Stacked weights are
    passed over, so that the loop that slices them can gather one layer at a time.
    """
    sizes = ambient_sizes()
    if sizes.keys() <= {"data"}:
        return module
    sizes.pop("fsdp", None)
    return with_arrays(
        module,
        [
            leaf.value
            if leaf.layer_axes or leaf.is_rounded_later
            else constrain_spec(leaf.value, to_spec(resolve(leaf.split, leaf.shape, sizes)[0]))
            for leaf in weights_in(module)
        ],
    )
