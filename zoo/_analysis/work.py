"""The arithmetic and memory traffic of a compiled program, on one device."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zoo._analysis.flops import taps_on_input
from zoo._analysis.hlo import Instruction, Module
from zoo._kernels import cost_in, share_in

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "while", "call"}
_FREE |= {"conditional", "opt-barrier", "custom-call", "partition-id"}
_FREE |= {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"}


class Kernel(NamedTuple):
    flops: float
    bytes: float
    runs: float


def kernels(module: Module, depthwise: Sequence[tuple[int, ...]] = ()) -> Iterator[Kernel]:
    """`depthwise` has the spatial shape of each depthwise kernel whose gradient is taken."""
    unmatched = list(depthwise)
    for instruction, runs in module.executed:
        callers, opcode = list(_callers(instruction)), instruction.opcode
        if any(caller.opcode == "fusion" or _stated_cost(caller) for caller in callers):
            continue
        share = math.prod(share_in(c.source) for c in callers if c.opcode == "conditional")
        if flops := _stated_cost(instruction):
            yield Kernel(flops, _traffic(instruction, [instruction]), runs * share)
        elif opcode not in _FREE and not opcode.endswith(("-start", "-done")):
            inner = list(_fused(module, instruction))
            flops = sum(_stated_cost(x) or _flops(x) / _excess(x, unmatched) for x in inner)
            yield Kernel(flops, _traffic(instruction, inner), runs * share)


def _callers(instruction: Instruction) -> Iterator[Instruction]:
    while instruction.computation.caller is not None:
        instruction = instruction.computation.caller
        yield instruction


def _stated_cost(instruction: Instruction) -> float | None:
    """Of a kernel whose shapes mislead. On a TPU, `ragged_dot` is a mostly masked convolution."""
    is_fused = instruction.opcode == "custom-call" and "tpu_custom_call" in instruction.attributes
    if is_fused or instruction.opcode in ("while", "convolution", "ragged-dot"):
        return cost_in(instruction.source)
    return None


def _excess(instruction: Instruction, depthwise: list[tuple[int, ...]]) -> int:
    """The CPU compiler takes a depthwise kernel's gradient from the diagonal of a dense one's.

    No mesh causes that, so only the diagonal counts. A match is removed from `depthwise`.
    """
    if instruction.opcode != "convolution" or instruction.source:
        return 1
    labels, out = instruction.find(r"dim_labels=\S*->(\w+)") or "", instruction.arrays[0][0]
    spatial = tuple(out[labels.index(str(dim))] for dim in range(len(out) - 2))
    channels = out[labels.index("f")]
    is_grouped = instruction.find(r"_group_count=(\d+)")
    if is_grouped or spatial not in depthwise or out[labels.index("b")] != channels:
        return 1
    depthwise.remove(spatial)
    return channels


def _fused(module: Module, instruction: Instruction) -> Iterator[Instruction]:
    yield instruction
    for name in instruction.called:
        for inner in module.computations[name].instructions.values():
            yield from _fused(module, inner)


def _traffic(instruction: Instruction, inner: list[Instruction]) -> float:
    """What it reads and writes. Of an array that it slices or updates, only that part counts."""
    parts = {
        x.operands[0].bytes: x.bytes
        for x in inner
        if x.opcode in ("dynamic-slice", "slice", "gather")
    }
    parts |= {x.bytes: x.operands[1].bytes for x in inner if x.opcode == "dynamic-update-slice"}
    sizes = (size for x in (instruction, *instruction.operands) for _, size in x.arrays)
    return sum(min(parts.get(size, size), size) for size in sizes)


def _flops(instruction: Instruction) -> float:
    if instruction.opcode not in ("dot", "convolution"):
        return 0.0
    out, left, right = (x.arrays[0][0] for x in (instruction, *instruction.operands[:2]))
    if instruction.opcode == "dot":
        summed = re.findall(r"\d+", instruction.find(r"lhs_contracting_dims=\{(.*?)\}") or "")
        return 2.0 * math.prod(out) * math.prod(left[int(dim)] for dim in summed)
    # The TPU compiler writes batched products as padded or dilated convolutions, so only the
    # places where the window meets real input count.
    of_left, of_right, of_out = re.split(r"_|->", instruction.find(r"dim_labels=([\w>\-]+)") or "")
    window = dict(re.findall(r"(\w+)=(\S+)", instruction.find(r"window=\{(.*?)\}") or ""))
    total = 2.0 * out[of_out.index("b")] * out[of_out.index("f")] * right[of_right.index("i")]
    for dim in range(len(out) - 2):
        size, stride, spread, gap, pad = (
            int(window[name].split("x")[dim].split("_")[0])
            if name in window
            else int(name != "pad")
            for name in ("size", "stride", "lhs_dilate", "rhs_dilate", "pad")
        )
        total *= taps_on_input(
            inputs=left[of_left.index(str(dim))],
            outputs=out[of_out.index(str(dim))],
            taps=size,
            stride=stride,
            before=pad,
            input_gap=spread,
            tap_gap=gap,
        )
    return total
