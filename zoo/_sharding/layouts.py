"""Annotation + mesh -> where each array goes."""

import collections
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from zoo._base import ShardingWarning, warn
from zoo._sharding.annotations import Leaf, is_shaped, walk
from zoo._sharding.mesh import describe, sizes_of
from zoo._sharding.split import AXES, Split

# Below these numbers of elements, gathering a weight costs more than holding it everywhere.
FSDP_MIN_MATRIX = 2**10
FSDP_MIN_VECTOR = 2**16
_LEAST_OVER_DATA = 2**7

Groups = list[tuple[str, ...]]


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh axes of each dimension of a leaf, and why any was left whole."""

    leaf: Leaf
    groups: Groups
    problems: tuple[str, ...] = ()

    @property
    def spec(self) -> PartitionSpec:
        return to_spec(self.groups)

    def shard_shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        pairs = zip(self.leaf.shape, self.groups, strict=True)
        return tuple(size // count_of(group, sizes) for size, group in pairs)


def count_of(group: tuple[str, ...], sizes: Mapping[str, int]) -> int:
    return math.prod(sizes.get(axis, 1) for axis in group)


def to_spec(groups: Groups) -> PartitionSpec:
    if not any(groups):
        return PartitionSpec()
    return PartitionSpec(*(group[0] if len(group) == 1 else group or None for group in groups))


def resolve(
    split: Split, shape: tuple[int, ...], sizes: Mapping[str, int]
) -> tuple[Groups, list[str]]:
    """The axes that really split each dimension, and a reason for each that cannot be split."""
    groups: Groups = [()] * (len(shape) - len(split.axes))
    problems = []
    for dim, named in enumerate(split.groups, start=len(groups)):
        group = tuple(axis for axis in named if axis in sizes)
        if group and shape[dim] % (count_of(group, sizes) * split.unit):
            size = f"{shape[dim]}"
            if split.unit > 1:
                size += f", or {shape[dim] / split.unit:g} blocks of {split.unit}"
            problems.append(
                f"dimension {dim} has size {size}, which "
                f"{describe({axis: sizes[axis] for axis in group})} does not divide"
            )
            group = ()
        groups.append(group)
    return groups, problems


def _place(leaf: Leaf, sizes: Mapping[str, int]) -> Placement:
    shape = leaf.shape
    groups, problems = resolve(leaf.split, shape, sizes)
    if "pipeline" in sizes and "pipeline" in leaf.uses:
        if shape[0] % sizes["pipeline"] == 0:
            groups[0] = ("pipeline",)
        else:
            problems.append(f"pipeline={sizes['pipeline']} does not divide its {shape[0]} layers")
    own = shape[leaf.layer_axes :]
    least = FSDP_MIN_MATRIX if sum(size > 1 for size in own) > 1 else FSDP_MIN_VECTOR
    if "fsdp" in sizes and math.prod(own) >= least and not any("fsdp" in g for g in groups):
        free = [dim for dim in range(leaf.layer_axes, len(shape)) if not groups[dim]]
        if fitting := [dim for dim in free if shape[dim] % sizes["fsdp"] == 0]:
            groups[max(fitting, key=lambda dim: shape[dim])] = ("fsdp",)
        elif free:
            listed = " or ".join(dict.fromkeys(str(shape[dim]) for dim in free))
            problems.append(f"fsdp={sizes['fsdp']} does not divide its free size {listed}")
    return Placement(leaf, groups, tuple(problems))


def _over_data(placement: Placement, sizes: Mapping[str, int]) -> Placement:
    """Also split over `data`, along the longest dimension of its shard that this divides."""
    shard, groups = placement.shard_shape(sizes), list(placement.groups)
    fitting = [dim for dim, size in enumerate(shard) if size % sizes.get("data", 1) == 0]
    if "data" not in sizes or any("data" in group for group in groups):
        return placement
    if math.prod(shard) < _LEAST_OVER_DATA or not fitting:
        return placement
    # A scan takes a stack's layers one at a time, so their axis comes last.
    dim = max(fitting, key=lambda dim: (dim >= placement.leaf.layer_axes, shard[dim]))
    groups[dim] = (*groups[dim], "data")
    return Placement(placement.leaf, groups)


def layout(tree: PyTree, sizes: Mapping[str, int], over_data: bool = False) -> list[Placement]:
    """A placement for each array of `tree`, in order. `over_data` splits all of them further."""
    placed = [_place(leaf, sizes) for leaf in walk(tree) if is_shaped(leaf.value)]
    by_ending: dict[str, list[Placement]] = collections.defaultdict(list)
    weights = [p for p in placed if p.leaf.follows is None]
    for weight in sorted(weights, key=lambda p: p.leaf.path.count(".")):
        parts = weight.leaf.path.split(".")
        for start in range(len(parts)):
            by_ending[".".join(parts[start:])].append(weight)

    def follow(placement: Placement) -> Placement:
        # Optimizer state inherits annotations but not always shapes, as with Adafactor. With
        # several models, its path may end as those of several weights do.
        leaf = placement.leaf
        if leaf.follows is None:
            return placement
        alike = [p for p in by_ending.get(leaf.follows, [placement]) if p.leaf.shape == leaf.shape]
        if not alike:
            return Placement(leaf, [()] * len(leaf.shape))
        weight = next((p for p in alike if p.leaf.split == leaf.split), alike[0])
        return Placement(leaf, weight.groups)

    return [
        _over_data(p, sizes) if over_data or p.leaf.is_over_data else p for p in map(follow, placed)
    ]


def warn_left_whole(placements: list[Placement], mesh: Mesh) -> None:
    for placement in placements:
        if placement.problems and not _is_on(placement.leaf.value, mesh):
            # A fixed location lets Python show each of these once, however often we place.
            warn(
                f"{placement.leaf.path or 'The array'} {placement.leaf.shape} is left whole where "
                f"{'; and where '.join(placement.problems)}. Results are unchanged, but devices "
                "hold more of it. Choose sizes that divide.",
                ShardingWarning,
                stacklevel=1,
            )


_IDLE = {
    "tensor": "no weight is annotated with it, so those devices repeat each other's work",
    "context": "it has no zoo.nn.Attention or the like, so those devices repeat each other's work",
    "pipeline": "it has no zoo.nn.Stack without state, so those devices repeat each other's work",
    "expert": "it has no experts, so the axis only splits the batch",
}


def usable_axes(model: PyTree) -> list[str]:
    leaves = walk(model)
    named = {axis for leaf in leaves for group in leaf.split.groups for axis in group}
    named |= {axis for leaf in leaves for axis in leaf.uses}
    return [axis for axis in AXES if axis in named or axis not in _IDLE]


def idle_axes(model: PyTree, sizes: Mapping[str, int]) -> list[str]:
    usable = usable_axes(model)
    remedies = {"tensor": "zoo.infer_splits finds annotations; or use data or fsdp instead"}
    return [
        f"This model cannot use {axis}={size}: {_IDLE[axis]}. "
        f"{remedies.get(axis, 'Use data or fsdp instead')}."
        for axis, size in sizes.items()
        if axis not in usable
    ]


def warn_idle_axes(model: PyTree, mesh: Mesh, in_use: Collection[str] = ()) -> None:
    sizes = {axis: size for axis, size in sizes_of(mesh).items() if axis not in in_use}
    for message in idle_axes(model, sizes):
        warn(message, ShardingWarning, stacklevel=1)


def _is_on(x: Any, mesh: Mesh) -> bool:
    concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return concrete and getattr(x.sharding, "mesh", None) == mesh


def array_shardings(
    tree: PyTree, mesh: Mesh, *, warn: bool = False, over_data: bool = False
) -> list[NamedSharding]:
    """A sharding for each array of `tree`, in order."""
    placements = layout(tree, sizes_of(mesh), over_data)
    if warn:
        warn_left_whole(placements, mesh)
    return [NamedSharding(mesh, placement.spec) for placement in placements]


def arrays_in(tree: PyTree) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if is_shaped(x)]


def with_arrays(tree: PyTree, arrays: list[Any]) -> PyTree:
    """`tree` with its arrays replaced, in order."""
    rest = iter(arrays)
    return jax.tree.map(lambda x: next(rest) if is_shaped(x) else x, tree)


def shardings_of(model: PyTree, mesh: Mesh) -> PyTree[NamedSharding | None]:
    """A tree like `model` with a `NamedSharding` for each array, and None for other leaves.

    Args:
        model: any tree of modules and arrays, real or abstract.
        mesh: from `zoo.make_mesh`.
    """
    shardings = iter(array_shardings(model, mesh, warn=True))
    return jax.tree.map(lambda x: next(shardings) if is_shaped(x) else None, model)
