"""Choosing the devices and the mesh of a run."""

import contextlib
import importlib.metadata
import importlib.util
import math
import platform
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from zoo._base import UsageError, plural
from zoo._sharding import describe, mesh_from, parse_sizes

DEFAULT_MESH = "data=4"
_REST = 4  # virtual devices made for an axis of size -1, unless others already need as many


def offer_cpu_devices(count: int) -> None:
    """Asks for virtual devices in case there is no accelerator. Too late if JAX has started."""
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", count)


def devices_needed(text: str) -> int:
    sizes = parse_sizes(text).values()
    fixed = math.prod(size for size in sizes if size > 0)
    return fixed * max(_REST // fixed, 2) if -1 in sizes else fixed


def choose_mesh(asked: str | None, preferred: str, devices: Sequence[Any] | None = None) -> Mesh:
    """The mesh asked for; else a recipe's preferred one, fitted to the number of devices.

    As in `make_mesh`, `data` takes the devices that are left unless it is given.
    """
    rest = jax.device_count() if devices is None else len(devices)
    if asked is None:
        sizes = {}
        for axis, size in reversed(parse_sizes(preferred).items()):
            if axis != "data":
                sizes[axis] = rest if size == -1 else math.gcd(size, rest)
                rest //= sizes[axis]
        return mesh_from({"data": rest, **sizes}, devices)
    sizes = parse_sizes(asked)
    left = 1 if -1 in sizes.values() else max(rest // math.prod(sizes.values()), 1)
    return mesh_from({"data": left, **sizes}, devices)


def check_every_host_takes_part(mesh: Mesh) -> None:
    if idle := set(range(jax.process_count())) - {
        device.process_index for device in mesh.devices.flat
    }:
        raise UsageError(
            f"The mesh {describe(mesh)} leaves host {min(idle)} without devices. Use all "
            f"{jax.device_count()} of them, for example with data=-1, or start fewer hosts."
        )


def describe_devices(count: int) -> str:
    device = jax.devices()[0]
    hosts = f" of {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    if device.platform != "cpu":
        return plural(count, f"{device.device_kind} accelerator") + hosts
    return f"{plural(count, 'virtual CPU device')}{hosts}, with no accelerator in use"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("shardzoo", "jax", "jaxlib", "equinox", "optax", "libtpu"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
