"""GPUs that are not there."""

import importlib.util
import re
from typing import Any, NamedTuple

import jax

from zoo._base import UsageError


class _Card(NamedTuple):
    name: str
    capability: str
    cores: int
    units: int  # of floating point, in a core
    threads: int  # in a core
    shared: int  # KiB of shared memory in a core
    cache: int  # MiB
    memory: int  # MiB
    bandwidth: float  # GB/s
    clock: float  # GHz


_HOPPER = "major: 9 feature_extension: ACCELERATED_FEATURES"
_BLACKWELL = "major: 10 feature_extension: ACCELERATED_FEATURES"
_CARDS = {
    "a100": _Card("A100-SXM4-80GB", "major: 8", 108, 64, 2048, 164, 40, 81_000, 2039, 1.41),
    "h100": _Card("H100 80GB HBM3", _HOPPER, 132, 128, 2048, 228, 50, 81_000, 3350, 1.98),
    "h200": _Card("H200", _HOPPER, 132, 128, 2048, 228, 50, 143_000, 4800, 1.98),
    "b200": _Card("B200", _BLACKWELL, 148, 128, 2048, 228, 126, 182_000, 8000, 1.97),
    "l4": _Card("L4", "major: 8 minor: 9", 58, 128, 1536, 100, 48, 22_500, 300, 2.04),
}


def _target(card: _Card) -> str:
    """XLA's description of a device, as the text of a protocol buffer."""
    figures = {
        "name": f'"NVIDIA {card.name}"',
        "core_count": card.cores,
        "fpus_per_core": card.units,
        "clock_rate_ghz": card.clock,
        "device_memory_size": card.memory * 2**20,
        "memory_bandwidth": int(card.bandwidth * 1e9),
        "l2_cache_size": card.cache * 2**20,
        "shared_memory_per_core": card.shared * 1024,
        "shared_memory_per_block_optin": (card.shared - 1) * 1024,
        "shared_memory_per_block": 48 * 1024,
        "threads_per_core_limit": card.threads,
        "threads_per_warp": 32,
        "block_dim_limit_x": 2**31 - 1,
        "thread_dim_limit_z": 64,
        "dnn_version": '"9.15.1"',
        **dict.fromkeys(("block_dim_limit_y", "block_dim_limit_z"), 2**16 - 1),
        **dict.fromkeys(
            ("threads_per_block_limit", "thread_dim_limit_x", "thread_dim_limit_y"), 1024
        ),
        **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
        **dict.fromkeys(
            ("driver_version", "runtime_version", "compile_time_toolkit_version"), '"13.0.0"'
        ),
    }
    listed = " ".join(f"{name}: {value}" for name, value in figures.items())
    return (
        f"gpu_device_info {{ {listed} cuda_compute_capability {{ {card.capability} }} }} "
        'platform_name: "CUDA" dnn_version_info { major: 9 minor: 15 } '
        f'device_description_str: "NVIDIA {card.name}"'
    )


def gpu_devices(topology: str) -> list[Any]:
    """NVIDIA GPUs that can compile, but not run. Needs the extra `cuda`, and no driver.

    Args:
        topology: a100, h100, h200, b200 or l4, and the hosts times the GPUs of each, as in
            "h100:2x8".
    """
    match = re.fullmatch(r"(\w+):(?:([1-9]\d*)x)?([1-9]\d*)", topology.lower())
    if not match or match[1] not in _CARDS:
        raise UsageError(
            f"Cannot read the topology {topology!r}. Write hosts and GPUs as h100:2x8, with one "
            f"of {', '.join(_CARDS)}; or TPUs as v5e:4x4."
        )
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise UsageError(
            "Compiling for GPUs needs JAX's CUDA plugin, which exists for Linux. Install "
            "shardzoo's extra `cuda`."
        )
    from jax.experimental import topologies

    jax.devices()  # which finds the plugins
    shape = f"{match[2] or 1}x1x{match[3]}"  # a fast network joins only a host's own
    try:
        target = _target(_CARDS[match[1]])
        return list(
            topologies.get_topology_desc("", "cuda", target_config=target, topology=shape).devices
        )
    except (RuntimeError, ValueError, NotImplementedError) as error:
        raise UsageError(f"JAX's CUDA plugin cannot describe {topology}: {error}") from error
