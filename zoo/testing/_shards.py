"""Checking what each device holds.

The expected shapes are worked out here, from the annotations and the rules in docs/sharding.md.
They must not come from the code that places arrays, which would agree with its own mistakes.
"""

import math
from collections.abc import Mapping, Sequence

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from zoo._base import plural
from zoo._sharding import Leaf, describe, matching, sizes_of, weights_in
from zoo.testing._mismatch import Mismatch


def _expected_shape(leaf: Leaf, sizes: Mapping[str, int]) -> tuple[int, ...]:
    parts = [1] * len(leaf.shape)
    used: set[str] = set()
    for dim, axes in enumerate(leaf.split.groups, start=len(parts) - len(leaf.split.axes)):
        count = math.prod(sizes.get(axis, 1) for axis in axes)
        if leaf.shape[dim] % (count * leaf.split.unit) == 0:
            parts[dim] = count
            used.update(axes)
    if "pipeline" in leaf.uses and "pipeline" in sizes and leaf.shape[0] % sizes["pipeline"] == 0:
        parts[0] = sizes["pipeline"]
    own = leaf.shape[leaf.layer_axes :]
    is_matrix = sum(size > 1 for size in own) > 1
    if "fsdp" in sizes and "fsdp" not in used and math.prod(own) >= (1024 if is_matrix else 65_536):
        free = [dim for dim in range(leaf.layer_axes, len(parts)) if parts[dim] == 1]
        if dividing := [dim for dim in free if leaf.shape[dim] % sizes["fsdp"] == 0]:
            parts[max(dividing, key=lambda dim: leaf.shape[dim])] = sizes["fsdp"]
    return tuple(size // count for size, count in zip(leaf.shape, parts, strict=True))


def _check_leaf(leaf: Leaf, expected: tuple[int, ...], mesh: Mesh, over_data: bool) -> None:
    """With `over_data`, any one dimension that `data` divides must be divided further."""
    count, allowed = sizes_of(mesh).get("data", 1), []
    if over_data and math.prod(expected) >= 128 and ("data",) not in leaf.split.groups:
        dims = (dim for dim, size in enumerate(expected) if size % count == 0)
        allowed = [(*expected[:i], expected[i] // count, *expected[i + 1 :]) for i in dims]
    expected = allowed[-1] if allowed else expected
    for shard in leaf.value.addressable_shards:
        if shard.data.shape not in (allowed or [expected]):
            raise Mismatch(
                f"On the mesh {describe(mesh)}, {leaf.path} {leaf.shape} is not split as it could "
                f"be: a device holds {shard.data.shape} instead of {expected}.",
                layer=leaf.path.rpartition(".")[0] or "model",
                mesh=mesh,
            )


def check_shards(
    model: PyTree, mesh: Mesh, opt_state: PyTree = None, over_data: bool = False
) -> None:
    """Fails if a device holds another part of an array than its annotation and the mesh give it.

    Optimizer state with the path and the shape of a weight must be split as that weight is.
    `over_data` splits it further; or without any such state, the `model`, which is gradients.
    """
    sizes, weights = sizes_of(mesh), {leaf.path: leaf for leaf in weights_in(model)}
    for leaf in weights.values():
        _check_leaf(leaf, _expected_shape(leaf, sizes), mesh, over_data and opt_state is None)
    for leaf in weights_in({"opt_state": opt_state}):
        weight = weights.get(leaf.follows or "")
        if weight is not None and weight.shape == leaf.shape:
            _check_leaf(leaf, _expected_shape(weight, sizes), mesh, over_data)


def check_must_split(model: PyTree, mesh: Mesh, patterns: Sequence[str]) -> None:
    sizes = sizes_of(mesh)
    weights = {leaf.path: leaf for leaf in weights_in(model)}
    for path in (path for pattern in patterns for path in matching(pattern, weights)):
        x: jax.Array = weights[path].value
        parts = x.size // math.prod(x.sharding.shard_shape(x.shape))
        if parts < (wanted := sizes.get("tensor", 1) * sizes.get("fsdp", 1)):
            raise Mismatch(
                f"On the mesh {describe(mesh)}, {path} {x.shape} is not split as it must be: it "
                f"is in {plural(parts, 'part')} instead of {wanted}. Its annotation is "
                f"{weights[path].split}; check that, and that its sizes divide.",
                layer=path.rpartition(".")[0] or "model",
                mesh=mesh,
            )
