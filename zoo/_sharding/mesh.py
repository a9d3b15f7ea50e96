"""Making, adopting and recognising meshes."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh
from jaxtyping import PyTree

from zoo._base import UsageError, check_count, keep_freed_memory
from zoo._sharding.split import AXES

COMMON_AXES = ("data", "fsdp", "tensor")


def use_cpu_devices(count: int) -> None:
    """Makes JAX run on virtual CPU devices. Call it before any array is made.

    This sets up the whole process. It also asks glibc to keep freed memory, which makes steps
    faster, unless `GLIBC_TUNABLES`, `LD_PRELOAD` or a `MALLOC_*` variable is set.

    Args:
        count: the number of devices.
    """
    check_count("The number of devices", count)
    keep_freed_memory()
    try:
        # The setting refuses to change once JAX has started, and nothing else public tells.
        jax.config.update("jax_num_cpu_devices", count + 1)
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        pass  # harmless only if JAX started with these very devices
    else:
        jax.config.update("jax_platforms", "cpu")
        return
    if jax.default_backend() != "cpu" or jax.local_device_count() != count:
        raise UsageError(
            f"JAX has already started with {jax.local_device_count()} {jax.default_backend()} "
            f"device(s), so it cannot switch to {count} CPU devices.\n"
            f"Call zoo.use_cpu_devices({count}) before anything makes an array or lists devices "
            f"(in a notebook, restart the kernel), or set JAX_NUM_CPU_DEVICES={count}."
        )


def make_mesh(
    *,
    data: int | None = None,
    fsdp: int = 1,
    tensor: int = 1,
    context: int = 1,
    expert: int = 1,
    pipeline: int = 1,
    devices: Sequence[Any] | None = None,
) -> Mesh:
    """A mesh with all six axes, laid out for the physical network.

    One size may be -1, and takes the remaining devices. Sizes that need fewer devices than exist
    take the first ones.

    Args:
        data: splits the batch. By default it takes the remaining devices, unless another size does.
        fsdp: splits the batch, and every large weight until it is used.
        tensor: splits weights as they are annotated.
        context: splits each sequence.
        expert: splits the batch, and a mixture's experts.
        pipeline: splits a `Stack`'s layers into stages.
        devices: by default, all of them.

    Example:
        `zoo.make_mesh(data=2, tensor=4)`
    """
    sizes = dict(fsdp=fsdp, tensor=tensor, context=context, expert=expert, pipeline=pipeline)
    if data is None:
        data = 1 if -1 in sizes.values() else -1
    pool = list(jax.devices() if devices is None else np.asarray(devices).flat)
    if not pool or len(set(pool)) != len(pool):
        raise UsageError("devices must list at least one device, and none twice.")
    sizes = _resolve({"data": data, **sizes}, pool)
    shape = [sizes[axis] for axis in AXES]
    return _auto_mesh(_arrange(shape, pool[: math.prod(shape)]), AXES)


def _resolve(sizes: dict[str, int], pool: list[Any]) -> dict[str, int]:
    free = [axis for axis, size in sizes.items() if size == -1]
    if len(free) > 1:
        raise UsageError(f"{' and '.join(free)} are each -1, but only one axis can take the rest.")
    fixed = {axis: size for axis, size in sizes.items() if axis not in free}
    for axis, size in fixed.items():
        check_count(f"The size of {axis}, unless -1,", size)
    needed = math.prod(fixed.values())
    if needed > len(pool):
        raise UsageError(
            f"The mesh {describe(fixed)} needs {needed} devices, but there are {len(pool)}.\n"
            f"Use smaller sizes, or virtual devices: zoo.use_cpu_devices({needed}) at the start "
            f"of the program, or --cpu-devices {needed} on the command line."
        )
    if free and len(pool) % needed:
        raise UsageError(
            f"{free[0]} takes the rest of {len(pool)} devices, which {describe(fixed)} does not "
            f"divide.\nGive {free[0]}={len(pool) // needed} to leave the others idle."
        )
    return fixed | dict.fromkeys(free, len(pool) // needed)


def _arrange(shape: list[int], devices: list[Any]) -> np.ndarray:
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if devices[0].platform == "gpu":  # their ids follow the network, but JAX lists them by process
        devices = sorted(devices, key=lambda device: device.id)
    if devices[0].platform != "tpu":
        return np.array(devices).reshape(shape)
    if slices == 1:
        try:
            return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        except (AssertionError, NotImplementedError):  # the chips do not form a box
            return np.array(devices).reshape(shape)
    across = []  # the slow network between slices goes to the outermost axes
    for size in shape:
        across.append(math.gcd(size, slices))
        slices //= across[-1]
    within = [size // part for size, part in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def _auto_mesh(devices: np.ndarray, names: Sequence[str]) -> Mesh:
    # With Explicit axes, JAX's default, with_sharding_constraint asserts instead of placing.
    return Mesh(devices, tuple(names), axis_types=(AxisType.Auto,) * len(names))


def adopt_mesh(mesh: Mesh, **roles: str) -> Mesh:
    """Another mesh with zoo's names for its axes. Every device keeps its position.

    Args:
        mesh: any `jax.sharding.Mesh`.
        roles: for each of zoo's axes, the mesh's name for it. Axes that already have one of zoo's
            names need no mention.

    Example:
        `zoo.adopt_mesh(mesh, data="batch", tensor="features")`
    """
    for role, name in roles.items():
        if role not in AXES:
            raise UsageError(f"{role} is not a mesh axis. Choose from {', '.join(AXES)}.")
        if name not in mesh.axis_names:
            raise UsageError(f"{role}={name!r}, but the mesh's axes are {mesh.axis_names}.")
    renamed = {name: role for role, name in roles.items()}
    kept = [(renamed.get(n, n), size) for n, size in mesh.shape.items() if size > 1 or n in renamed]
    sizes = dict(kept)
    if len(renamed) != len(roles) or len(sizes) != len(kept) or not set(sizes) <= set(AXES):
        raise UsageError(
            f"Each of the axes {mesh.axis_names} needs one role of its own, as in\n"
            f"    {_adopt_call(mesh)}"
        )
    sizes |= {axis: 1 for axis in AXES if axis not in sizes}
    return _auto_mesh(mesh.devices.reshape(tuple(sizes.values())), tuple(sizes))


def _adopt_call(mesh: Mesh | AbstractMesh) -> str:
    unused = [
        a for a in dict.fromkeys(("data", "tensor", *COMMON_AXES, *AXES)) if a not in mesh.shape
    ]
    foreign = [name for name in mesh.axis_names if name not in AXES]
    roles = "".join(f', {role}="{name}"' for role, name in zip(unused, foreign, strict=False))
    return f"mesh = zoo.adopt_mesh(mesh{roles})"


def _why_foreign(mesh: Mesh | AbstractMesh) -> str | None:
    for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True):
        if kind == AxisType.Manual:  # inside shard_map, the caller has taken this axis over
            continue
        if name not in AXES:
            return f"The mesh axis {name!r} is not one of zoo's axes"
        if kind != AxisType.Auto:
            return f"The mesh axis {name!r} is Explicit, not Auto"
    return None


def _automatic_sizes(mesh: Mesh | AbstractMesh) -> dict[str, int]:
    return {name: mesh.shape[name] for name in mesh.auto_axes if mesh.shape[name] > 1}


def is_tracing(tree: PyTree) -> bool:
    """Whether we are inside a transformation, even if `tree` holds only constants."""
    leaves = jax.tree.leaves(tree)
    return any(isinstance(x, jax.core.Tracer) for x in leaves) or isinstance(
        jax.device_put(0), jax.core.Tracer
    )


def sizes_of(mesh: Mesh) -> dict[str, int]:
    """The axes larger than 1. Refuses a mesh that is not one of ours."""
    is_ambient = isinstance(mesh, AbstractMesh) and is_tracing(None)  # all that `jit` can see
    if not (isinstance(mesh, Mesh) or is_ambient):
        raise UsageError(f"Expected a mesh from zoo.make_mesh, but got {type(mesh).__name__}.")
    if reason := _why_foreign(mesh):
        raise UsageError(
            f"{reason}. Use zoo.make_mesh, or convert this mesh:\n    {_adopt_call(mesh)}"
        )
    return _automatic_sizes(mesh)


def ambient_sizes() -> dict[str, int]:
    """The axes larger than 1 of the mesh that `jax.set_mesh` set.

    Empty without one, and under one that is not ours, where the layers just compute.
    """
    mesh = jax.sharding.get_abstract_mesh()
    return {} if mesh.empty or _why_foreign(mesh) else _automatic_sizes(mesh)


def any_mesh() -> contextlib.AbstractContextManager[Any]:
    """To trace in: the mesh that is set, or else one whose axes all have size 1."""
    if not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    count = len(AXES)
    return jax.sharding.use_abstract_mesh(
        AbstractMesh((1,) * count, AXES, (AxisType.Auto,) * count)
    )


def describe(mesh: Mesh | Mapping[str, int]) -> str:
    """As `--mesh` spells it: "data=2,tensor=2"."""
    sizes = mesh.shape if isinstance(mesh, Mesh) else mesh
    return ",".join(f"{axis}={size}" for axis, size in sizes.items() if size != 1) or "data=1"


def parse_sizes(text: str) -> dict[str, int]:
    """The inverse of `describe`."""
    sizes: dict[str, int] = {}
    for part in text.split(","):
        axis, _, size = (word.strip() for word in part.partition("="))
        valid = size == "-1" or (size.isdecimal() and int(size) > 0)
        if axis not in AXES or axis in sizes or not valid:
            raise UsageError(
                f"Cannot read {part!r} in the mesh {text!r}. Write it as data=2,tensor=2: each "
                f"of {', '.join(AXES)} at most once, with a positive size or -1 for the rest."
            )
        sizes[axis] = int(size)
    return sizes


def mesh_from(sizes: Mapping[str, int], devices: Sequence[Any] | None = None) -> Mesh:
    """`make_mesh`, except that every axis left out, `data` included, has size 1."""
    return make_mesh(**{"data": 1, **sizes}, devices=devices)


def factorings(count: int, axes: Sequence[str]) -> list[dict[str, int]]:
    """Every way to share exactly `count` devices among `axes`."""
    if not axes:
        return [{}] if count == 1 else []
    return [
        {axes[0]: size, **rest}
        for size in range(count, 0, -1)
        if count % size == 0
        for rest in factorings(count // size, axes[1:])
    ]
