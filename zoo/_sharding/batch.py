"""Checking batches and splitting them over the mesh."""

import math
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from zoo._base import UsageError
from zoo._sharding.annotations import is_shaped, path_name
from zoo._sharding.constraints import constrain_spec
from zoo._sharding.layouts import count_of, to_spec
from zoo._sharding.mesh import ambient_sizes, is_tracing, sizes_of
from zoo._sharding.placement import put
from zoo._sharding.split import BATCH_AXES

T = TypeVar("T")
_NO_EXAMPLES = "The batch holds no examples. Give it arrays (not lists) with one row per example."


def as_arrays(batch: PyTree) -> PyTree:
    """Every field as an array of a type that JAX computes in. Text fields become None.

    Python numbers become arrays too, or each new value would compile the step again.
    """

    def convert(keys: Any, x: Any) -> Any:
        if isinstance(x, jax.Array | jax.ShapeDtypeStruct):
            return x
        x = np.asarray(x)
        if x.dtype.kind in "OSU":
            return None
        return narrowed(x, f"The batch's {path_name(keys) or 'array'}")

    return jax.tree.map_with_path(convert, batch)


def narrowed(x: np.ndarray, name: str) -> np.ndarray:
    """In the type that JAX would give it, where JAX would let a large integer wrap around."""
    narrow = x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
    if x.dtype.kind in "iu" and narrow.dtype != x.dtype and (lost := x[narrow != x]).size:
        raise UsageError(
            f"{name} holds {lost[0]}, which {narrow.dtype} cannot. Scale it or make it a float "
            "first, leave it out, or turn on jax_enable_x64."
        )
    return narrow


def lengths_of(batch: PyTree) -> set[int]:
    """Of the fields. Scalars belong to the whole batch and have none."""
    return {x.shape[0] for x in jax.tree.leaves(batch) if is_shaped(x) and x.shape}


def checked_batch(batch: PyTree) -> PyTree:
    """As arrays. Its fields may differ in length, and a loss that draws its own needs none."""
    batch = as_arrays(batch)
    lists = jax.tree.leaves(batch, is_leaf=lambda x: isinstance(x, list))
    if lengths_of(batch) == {0} or (
        not lengths_of(batch) and any(isinstance(x, list) for x in lists)
    ):
        raise UsageError(_NO_EXAMPLES)
    return batch


def listed_lengths(batch: PyTree) -> str:
    return ", ".join(
        f"{path_name(keys)} has {x.shape[0]}"
        for keys, x in jax.tree.leaves_with_path(batch)
        if is_shaped(x) and x.shape
    )


def batch_size(batch: PyTree) -> int:
    """The length that all fields share."""
    lengths = lengths_of(batch)
    if len(lengths) > 1:
        raise UsageError(
            f"The fields of a batch must have the same length, but {listed_lengths(batch)}.\n"
            "Give each field one row per example, and keep other arrays out of the batch."
        )
    if not any(lengths):
        raise UsageError(_NO_EXAMPLES)
    return lengths.pop()


def batch_axes(sizes: dict[str, int]) -> tuple[str, ...]:
    return tuple(axis for axis in BATCH_AXES if axis in sizes)


def batch_sharding(shape: tuple[int, ...], mesh: Mesh, dim: int = 0) -> NamedSharding:
    """For a field whose examples lie along `dim`.

    Outside `jit`, JAX refuses an uneven split: such a field is replicated, and the constraint
    inside the step splits it.
    """
    sizes = sizes_of(mesh)
    axes = batch_axes(sizes)
    even = len(shape) > dim and shape[dim] % count_of(axes, sizes) == 0
    return NamedSharding(mesh, to_spec([()] * dim + [axes] if even else []))


def constrain_batch(tree: T) -> T:
    """Splits the leading axis of every array over the ambient mesh, evenly or not."""
    if not (axes := batch_axes(ambient_sizes())):
        return tree

    def apply(x: Any) -> Any:
        if not is_shaped(x) or not x.shape:
            return x
        rest: list[Any] = [PartitionSpec.UNCONSTRAINED] * (x.ndim - 1)
        return constrain_spec(x, PartitionSpec(axes, *rest))

    return jax.tree.map(apply, tree)


def constrain_results(tree: T) -> T:
    """As `constrain_batch`, for arrays that the caller's `jit` may return.

    The compiler would return 12 rows on 8 devices in 4 parts, which JAX cannot describe and
    raises at. Such an array is gathered.
    """
    sizes = ambient_sizes()
    ways = count_of(batch_axes(sizes), sizes)

    def apply(x: Any) -> Any:
        rows = x.shape[0] if is_shaped(x) and x.shape else None
        if isinstance(rows, int) and 1 < math.gcd(rows, ways) < ways:
            rest: list[Any] = [PartitionSpec.UNCONSTRAINED] * (x.ndim - 1)
            return constrain_spec(x, PartitionSpec(None, *rest))
        return constrain_batch(x)

    return jax.tree.map(apply, tree)


def shard_batch(batch: T, mesh: Mesh) -> T:
    """Splits the leading axis of every field over the mesh's data, fsdp and expert axes.

    Outside `jit`, a batch that does not divide is replicated; inside, any size is split.

    Args:
        batch: a tree of arrays with a row for each example.
        mesh: from `zoo.make_mesh`; inside `jit`, also `jax.sharding.get_abstract_mesh()`.
    """
    spec = to_spec([batch_axes(sizes_of(mesh))])
    batch = checked_batch(batch)
    if not is_tracing(batch):
        return place_batch(batch, mesh)
    split = NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, split) if x.ndim else x, batch
    )


def place_batch(batch: T, mesh: Mesh, dim: int = 0) -> T:
    return jax.tree.map(lambda x: put(x, batch_sharding(x.shape, mesh, dim)), batch)
