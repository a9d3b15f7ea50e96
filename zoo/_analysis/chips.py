"""What devices can do, and so how long work takes on them."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

import jax

from zoo._base import warn


@dataclasses.dataclass(frozen=True)
class Chip:
    """Per device and second. `link` is the bytes that it can send."""

    flops: float
    bandwidth: float
    link: float
    latency: float = 1e-6  # seconds for each hop of a collective
    launch: float = 1e-6  # seconds for each kernel
    memory: int | None = None
    scatters: bool = True  # whether its compiler has a reduce-scatter

    def computing(self, flops: float, bytes: float) -> float:
        return self.launch + max(flops / self.flops, bytes / self.bandwidth)

    def communicating(self, kind: str, bytes: float, devices: int, count: float = 1) -> float:
        """As on a ring: an all-reduce is a reduce-scatter and then an all-gather."""
        if kind == "collective-permute":
            return count * self.latency + bytes / self.link
        hops = (devices - 1) * (2 if kind == "all-reduce" else 1)
        return hops * (count * self.latency + bytes / devices / self.link)


# Peak 16-bit rate, memory bandwidth, and half of the bidirectional interconnect bandwidth, as the
# makers state them. docs/planning.md has the table.
_V5E, _V5P, _V6E = (
    Chip(197e12, 819e9, 200e9),
    Chip(459e12, 2765e9, 600e9),
    Chip(918e12, 1638e9, 400e9),
)
_A100 = Chip(312e12, 2039e9, 300e9)
# By patterns of a device's kind. The first that matches counts.
_CHIPS = {
    r"TPU v4$": Chip(275e12, 1200e9, 268e9),
    r"TPU v5( lite|e)": _V5E,
    r"TPU v5p?$": _V5P,
    r"TPU v6( lite|e)": _V6E,
    r"TPU7x?$": Chip(2307e12 / 2, 7380e9 / 2, 600e9 / 2),  # a device is half a chip
    r"\bG?B200": Chip(2250e12, 8000e9, 900e9),
    r"\bG?H200": Chip(989e12, 4800e9, 450e9),
    r"\bH100 PCIe": Chip(756e12, 2000e9, 64e9),
    r"\bH100": Chip(989e12, 3350e9, 450e9),
    r"\bA100.*40GB": Chip(312e12, 1555e9, 300e9),
    r"\bA100": _A100,
    r"\bL40S": Chip(362e12, 864e9, 32e9),
    r"\bL4$": Chip(121e12, 300e9, 32e9),
    r"\bA10$": Chip(125e12, 600e9, 32e9),
    r"\bV100": Chip(125e12, 900e9, 150e9),
    r"\bT4$": Chip(65e12, 320e9, 16e9),
}
# One core, roughly. `python -m benchmarks.plan` checks the choices that follow from it.
_CORE = Chip(45e9, 7e9, 2.5e9, latency=10e-6, launch=1e-6)


def chip_of(devices: Sequence[Any]) -> Chip:
    device = devices[0]
    if device.platform == "cpu":
        # Virtual devices share the cores and the memory, so repeated work costs time too.
        local = sum(other.process_index == device.process_index for other in devices)
        share = (os.cpu_count() or 1) / local
        waiting = max(1 / share, 1)
        return Chip(
            _CORE.flops * share,
            _CORE.bandwidth * share,
            _CORE.link * share,
            _CORE.latency * waiting,
            _CORE.launch * waiting,
            memory=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // local,
            scatters=False,
        )
    chip = next(
        (chip for kind, chip in _CHIPS.items() if re.search(kind, device.device_kind)), None
    )
    if chip is None:
        warn(f"There are no figures for {device.device_kind}; times are an A100's.", stacklevel=2)
    memory = getattr(device, "device_memory_bytes_limit", None)
    # Another process's device cannot be asked.
    own = [other for other in devices if other.process_index == jax.process_index()]
    if device.platform != "tpu" and own:
        memory = (own[0].memory_stats() or {}).get("bytes_limit")
    return dataclasses.replace(chip or _A100, memory=memory)
