"""What devices can do, and so how long work takes on them."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from typing import Any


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


# Peak bfloat16 rate, memory bandwidth, and half of the bidirectional interconnect bandwidth, from
# Google Cloud's page on each TPU. docs/planning.md gives the sources.
_CHIPS = {
    "TPU v4": Chip(275e12, 1200e9, 268e9),
    "TPU v5 lite": Chip(197e12, 819e9, 200e9),
    "TPU v5": Chip(459e12, 2765e9, 600e9),
    "TPU v6 lite": Chip(918e12, 1638e9, 400e9),
}
_OTHER = Chip(312e12, 2039e9, 300e9)  # an A100 SXM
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
    if device.device_kind not in _CHIPS and "A100" not in device.device_kind:
        warnings.warn(
            f"There are no figures for {device.device_kind}; times are an A100's.", stacklevel=2
        )
    memory = getattr(device, "device_memory_bytes_limit", None)
    if device.platform != "tpu":
        memory = (device.memory_stats() or {}).get("bytes_limit")
    return dataclasses.replace(_CHIPS.get(device.device_kind, _OTHER), memory=memory)
