"""What devices can do, and so how long work takes on them."""

import dataclasses
import math
import os
import re
from collections.abc import Sequence
from typing import Any

import jax

from zoo._base import UsageError

FIGURES = "ZOO_DEVICE_FIGURES"
FIGURES_ARE = "its TFLOP/s in 16 bits, and the GB/s of its memory and of its link"


@dataclasses.dataclass(frozen=True)
class Chip:
    """Per device and second. `link` is the bytes that it can send; `network`, between hosts."""

    flops: float
    bandwidth: float
    link: float
    latency: float = 1e-6  # seconds for each hop of a collective
    launch: float = 1e-6  # seconds for each kernel
    memory: int | None = None
    scatters: bool = True  # whether its compiler has a reduce-scatter
    float32_share: float = 1  # of `flops`, for float32 operands
    network: float | None = None  # None where `link` reaches all hosts
    is_known: bool = True  # or else the figures serve only to rank meshes

    def rate(self, itemsize: float) -> float:
        return self.flops * (self.float32_share if itemsize > 2 else 1)

    def computing(self, flops: float, bytes: float, itemsize: float) -> float:
        return self.launch + max(flops / self.rate(itemsize), bytes / self.bandwidth)

    def communicating(
        self, kind: str, bytes: float, devices: int, count: float = 1, hosts: int = 1
    ) -> float:
        """As on a ring: an all-reduce is a reduce-scatter and then an all-gather.

        Between hosts, a ring can use the network of all of a host's devices that take part.
        """
        link, latency = self.link, self.latency
        if hosts > 1 and self.network is not None:
            sharing = (
                1 if kind in ("all-to-all", "collective-permute") else max(devices // hosts, 1)
            )
            link, latency = min(link, sharing * self.network), 5 * latency
        if kind == "collective-permute":
            return count * latency + bytes / link
        hops = (devices - 1) * (2 if kind == "all-reduce" else 1)
        return hops * (count * latency + bytes / devices / link)


def _gpu(flops: float, bandwidth: float, link: float, float32_share: float = 0.5) -> Chip:
    """From Ampere on, float32 products run as TF32. A host has up to 200 Gbit/s for each GPU."""
    return Chip(flops, bandwidth, link, float32_share=float32_share, network=min(25e9, link / 8))


# Peak 16-bit rate, memory bandwidth, and half of the bidirectional interconnect bandwidth, as the
# makers state them; none was checked on hardware. Those of v4 to v6e are from
# https://docs.cloud.google.com/tpu/docs/v4 and the pages beside it. The link of v4 is a pod's
# all-reduce bandwidth for each chip.
_V5E, _V5P, _V6E = (
    Chip(197e12, 819e9, 200e9),
    Chip(459e12, 2765e9, 600e9),
    Chip(918e12, 1638e9, 400e9),
)
_A100 = _gpu(312e12, 2039e9, 300e9)
# By patterns of a device's kind. The first that matches counts.
_CHIPS = {
    r"TPU v4$": Chip(275e12, 1200e9, 268e9),
    r"TPU v5( lite|e)": _V5E,
    r"TPU v5p?$": _V5P,
    r"TPU v6( lite|e)": _V6E,
    r"TPU7x?$": Chip(2307e12 / 2, 7380e9 / 2, 600e9 / 2),  # a device is half a chip
    r"\bG?B200": _gpu(2250e12, 8000e9, 900e9),
    r"\bG?H200": _gpu(989e12, 4800e9, 450e9),
    r"\bH100 PCIe": _gpu(756e12, 2000e9, 64e9),
    r"\bH100": _gpu(989e12, 3350e9, 450e9),
    r"\bA100.*40GB": _gpu(312e12, 1555e9, 300e9),
    r"\bA100": _A100,
    r"\bL40S": _gpu(362e12, 864e9, 32e9),
    r"\bL4$": _gpu(121e12, 300e9, 32e9),
    r"\bA10$": _gpu(125e12, 600e9, 32e9),
    r"\bV100": _gpu(125e12, 900e9, 150e9, 0.125),
    r"\bT4$": _gpu(65e12, 320e9, 16e9, 0.125),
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
    if given := os.environ.get(FIGURES):
        chip = _given(given)
    memory = getattr(device, "device_memory_bytes_limit", None)
    if device.platform != "tpu":  # only a device of this process can be asked
        for own in [device for device in devices if device in jax.local_devices()][:1]:
            memory = (own.memory_stats() or {}).get("bytes_limit")
    return dataclasses.replace(chip or _A100, memory=memory, is_known=chip is not None)


def _given(text: str) -> Chip:
    try:
        flops, bandwidth, link = figures = [float(part) for part in text.split(",")]
    except ValueError:
        figures = [0]
    if not all(0 < figure < math.inf for figure in figures):
        raise UsageError(f"{FIGURES} is {text!r}. Give {FIGURES_ARE}, as in 165,1008,32.")
    return _gpu(flops * 1e12, bandwidth * 1e9, link * 1e9)


def host_of(device: Any) -> tuple[int, int]:
    return device.process_index, getattr(device, "slice_index", 0)
