"""What the contenders share.

A contender is a generator. It sets up and yields; then, for each round, it does the work, waits
for it, and yields `{"check": ...}`: a loss or other number on which all contenders must agree.
"""

import os
from typing import Any


def use_devices(count: int) -> list[Any]:
    """Accelerators if there are any, else virtual CPU devices."""
    import jax

    jax.config.update("jax_num_cpu_devices", count)
    if jax.device_count() < count:
        print(f"needs {count} devices, and found {jax.device_count()}", flush=True)
        os._exit(3)
    return jax.devices()[:count]


def peer_mesh(**sizes: int) -> tuple[Any, Any]:
    """A mesh made without zoo, and a function from a spec's parts to a sharding on it."""
    import math

    import jax
    from jax.sharding import AxisType, NamedSharding, PartitionSpec

    devices = use_devices(math.prod(sizes.values()))
    kinds = (AxisType.Auto,) * len(sizes)
    mesh = jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=kinds, devices=devices)
    return mesh, lambda *parts: NamedSharding(mesh, PartitionSpec(*parts))
