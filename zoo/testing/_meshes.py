"""The meshes that a check tries."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from zoo._base import UsageError
from zoo._kernels import Form, tuned_form
from zoo._sharding import AXES, COMMON_AXES, factorings, mesh_from, sizes_of, usable_axes
from zoo.testing._program import Program, Trial
from zoo.testing._rewriting import equations_in
from zoo.testing._source import is_the_users

Meshes = Mesh | Sequence[Mesh] | None


def device_count() -> int:
    if jax.device_count() == 1:
        raise UsageError(
            "There is only one device, so there is nothing to compare it with.\n"
            "Call zoo.use_cpu_devices(8) first: at the top of the script, or in conftest.py."
        )
    return jax.device_count()


def listed_meshes(meshes: Mesh | Sequence[Mesh]) -> list[Mesh]:
    listed = [meshes] if isinstance(meshes, Mesh) else list(meshes)
    _check_not_empty("meshes", listed)
    for mesh in listed:
        sizes_of(mesh)
    return listed


def listed_kernels(kernels: Sequence[Form] | None) -> list[Form]:
    if kernels is None:
        return list(dict.fromkeys([tuned_form(), "accelerator"]))
    listed: Any = [kernels] if isinstance(kernels, str) else list(kernels)
    _check_not_empty("kernels", listed)
    return listed


def _check_not_empty(name: str, listed: list[Any]) -> None:
    if not listed:
        raise UsageError(
            f"{name} is empty, so nothing would be checked. Leave it out for a default."
        )


def every_mesh(model: PyTree, by_hand: Sequence[str]) -> list[Mesh]:
    axes = dict.fromkeys([*COMMON_AXES, *usable_axes(model), *by_hand])
    counts = range(2, device_count() + 1)
    return [mesh_from(sizes) for n in counts for sizes in factorings(n, list(axes))]


def usual_meshes(model: PyTree, by_hand: Sequence[str]) -> list[Mesh]:
    """Each axis that the model can use, the common ones mixed, and a size that is odd.

    Two devices cannot show which way a ring runs, so axes that are used `by_hand` get more sizes.
    """
    count = min(device_count(), 8)
    candidates = [{"data": count}, {"fsdp": min(count, 4)}, {"tensor": 2}, {"tensor": 4}]
    candidates += [{"data": 2, "tensor": 3}, {"data": 2, "fsdp": 2, "tensor": 2}]
    if count < 8:
        candidates.append({"data": 2, "tensor": 2})
    candidates += [{axis: 2} for axis in usable_axes(model) if axis not in COMMON_AXES]
    candidates += [{axis: size} for axis in by_hand for size in (2, 3, 4)]
    if 2 < 2 ** len(by_hand) <= count:
        candidates.append(dict.fromkeys(by_hand, 2))
    meshes = (mesh_from(sizes) for sizes in candidates if math.prod(sizes.values()) <= count)
    return list(dict.fromkeys(meshes))


def axes_used_by_hand(program: Program) -> set[str]:
    """Those that the user's own `shard_map`s split an input over, or sum or exchange along.

    The backward pass is left out, since JAX splits what it saves for that over every axis.
    """
    named: list[Any] = []
    for equation in equations_in(program.jaxpr):
        is_forward = "transpose" not in str(equation.source_info.name_stack)
        if equation.primitive.name == "shard_map" and is_forward and is_the_users(equation):
            named += map(tuple, equation.params["in_specs"])
            for inner in equations_in(equation.params["jaxpr"]):
                named += [inner.params.get("axis_name"), inner.params.get("axes")]
    return {axis for axis in jax.tree.leaves(named) if axis in AXES}


def find_axes_used_by_hand(reference: Program, trace: Callable[[Trial], Program]) -> list[str]:
    """A layer may skip its `shard_map` where the axis has size 1, so we trace at size 2 too."""
    used = axes_used_by_hand(reference)
    groups = [COMMON_AXES, [axis for axis in AXES if axis not in COMMON_AXES]]
    while groups:
        axes = [axis for axis in groups.pop() if axis not in used]
        try:
            if axes:
                used |= axes_used_by_hand(trace(Trial(mesh_from(dict.fromkeys(axes, 2)), "plain")))
        except Exception:  # too few devices, or a fault that the check itself will then meet
            groups += [[axis] for axis in axes] if len(axes) > 1 else []
            used |= set(axes) if len(axes) == 1 else set()
    return [axis for axis in AXES if axis in used]


def does_not_divide(error: Exception) -> bool:
    """Whether a layer refuses a mesh for its sizes."""
    return re.search("divisi|divide|evenly|cannot reshape", str(error)) is not None


def smaller_meshes(mesh: Mesh) -> Iterator[Mesh]:
    """Those that lack one of its axes, and then those in which one is smaller."""
    sizes: Mapping[str, int] = sizes_of(mesh)
    for axis in sizes:
        yield mesh_from({**sizes, axis: 1})
    for axis, size in sizes.items():
        for smaller in range(2, min(size, 5)):
            yield mesh_from({**sizes, axis: smaller})
