"""The arithmetic and memory traffic of a compiled program, on one device."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zoo._analysis.hlo import Instruction, Module

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "while", "call"}
_FREE |= {"conditional", "opt-barrier", "custom-call", "partition-id"}
_FREE |= {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"}


class Kernel(NamedTuple):
    flops: float
    bytes: float
    runs: int


def kernels(module: Module) -> Iterator[Kernel]:
    for instruction, runs in module.executed:
        caller, opcode = instruction.computation.caller, instruction.opcode
        if opcode in _FREE or opcode.endswith(("-start", "-done")):
            continue
        if caller is None or caller.opcode != "fusion":
            inner = list(_fused(module, instruction))
            yield Kernel(sum(map(_flops, inner)), _traffic(instruction, inner), runs)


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
        at = np.add.outer(
            np.arange(out[of_out.index(str(dim))]) * stride - pad, np.arange(size) * gap
        )
        total *= (
            (at >= 0) & (at % spread == 0) & (at // spread < left[of_left.index(str(dim))])
        ).sum()
    return float(total)
