"""Choosing the devices and the mesh of a run."""

import contextlib
import glob
import importlib.metadata
import importlib.util
import math
import os
import platform

import jax
from jax.sharding import Mesh

from zoo._sharding.mesh import make_mesh, mesh_from, parse_sizes

DEFAULT_MESH = "data=4"
_REST = 4  # virtual devices made for an axis of size -1, unless others already need as many


def offer_cpu_devices(count: int) -> None:
    """Asks for virtual devices in case there is no accelerator. Too late if JAX has started."""
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", count)


def in_cluster() -> bool:
    """Whether this process is one of several that JAX can detect. It asks no server."""
    counts = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
    if any(os.environ.get(name, "1") != "1" for name in counts):
        return True
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return False
    if (workers := os.environ.get("TPU_WORKER_HOSTNAMES")) is not None:
        return "," in workers
    chips = glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")
    return bool(chips) and importlib.util.find_spec("libtpu") is not None


def devices_needed(text: str) -> int:
    sizes = parse_sizes(text).values()
    fixed = math.prod(size for size in sizes if size > 0)
    return fixed * max(_REST // fixed, 2) if -1 in sizes else fixed


def fit_mesh(preferred: str) -> Mesh:
    """A recipe's preferred mesh, stretched or shrunk to use all the devices there are."""
    rest, sizes = jax.device_count(), {}
    for axis, size in reversed(parse_sizes(preferred).items()):
        if axis != "data":
            sizes[axis] = rest if size == -1 else math.gcd(size, rest)
            rest //= sizes[axis]
    return mesh_from({"data": rest, **sizes})


def choose_mesh(asked: str | None, preferred: str) -> Mesh:
    if asked is None:
        return fit_mesh(preferred)
    sizes = parse_sizes(asked)
    if "data" in sizes or -1 in sizes.values():
        return mesh_from(sizes)
    # As in make_mesh, data takes the devices that are left; here, as many as it can.
    return make_mesh(data=max(jax.device_count() // math.prod(sizes.values()), 1), **sizes)  # type: ignore[arg-type]


def describe_devices(count: int) -> str:
    device = jax.devices()[0]
    plural = "s" * (count != 1)
    hosts = f" of {jax.process_count()} hosts" * (jax.process_count() > 1)
    if device.platform != "cpu":
        return f"{count} {device.device_kind} accelerator{plural}{hosts}"
    return f"{count} virtual CPU device{plural}{hosts}, with no accelerator in use"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("shardzoo", "jax", "jaxlib", "equinox", "optax", "libtpu"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
