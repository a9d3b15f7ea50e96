"""The arithmetic and memory traffic of a compiled program, on one device."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zoo._analysis.flops import taps_on_input
from zoo._analysis.hlo import Instruction, Module
from zoo._kernels import cost_in

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "while", "call"}
_FREE |= {"conditional", "opt-barrier", "custom-call", "partition-id"}
_FREE |= {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"}


class Kernel(NamedTuple):
    flops: float
    bytes: float
    runs: float
    itemsize: float  # of the operands of its products


def kernels(module: Module, depthwise: Sequence[tuple[int, ...]] = ()) -> Iterator[Kernel]:
    """`depthwise` has the spatial shape of each depthwise kernel whose gradient is taken."""
    unmatched = list(depthwise)
    for instruction, runs in module.executed:
        callers, opcode = list(instruction.callers), instruction.opcode
        if any(caller.opcode == "fusion" or _stated_cost(caller) for caller in callers):
            continue
        inner, flops = [instruction], _stated_cost(instruction)
        if (
            not flops
            and (_product_in(instruction) or opcode not in _FREE)
            and not _is_waiting(opcode)
        ):
            inner = list(_fused(module, instruction))
            flops = sum(_stated_cost(x) or _flops(x) / _excess(x, unmatched) for x in inner)
        if flops is not None:
            traffic, itemsize = _traffic(instruction, inner), _itemsize(module, instruction)
            yield Kernel(flops, traffic, runs * instruction.share, itemsize)


def _is_waiting(opcode: str) -> bool:
    return opcode.endswith(("-start", "-done"))


def _product_in(instruction: Instruction) -> str | None:
    """ "dot" or "convolution", if it is one, or a call of a GPU's library for one."""
    if instruction.opcode != "custom-call":
        return instruction.opcode if instruction.opcode in ("dot", "convolution") else None
    library = instruction.find(r'custom_call_target="__(cublas|cudnn\$conv)')
    return library and ("dot" if library == "cublas" else "convolution")


def _itemsize(module: Module, instruction: Instruction) -> float:
    products = [x for x in _fused(module, instruction) if _product_in(x)] or [instruction]
    arrays = [array for x in products[0].operands[:1] for array in x.arrays[:1]]
    return max((size / max(math.prod(shape), 1) for shape, size in arrays), default=2)


def _stated_cost(instruction: Instruction) -> float | None:
    """Of a kernel whose shapes mislead. On a TPU, `ragged_dot` is a mostly masked convolution."""
    is_fused = instruction.find(r'custom_call_target="(tpu_custom_call|__cudnn\$fmha)')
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
    if (product := _product_in(instruction)) is None:
        return 0.0
    out, left, right = (x.arrays[0][0] for x in (instruction, *instruction.operands[:2]))
    if product == "dot":
        listed = instruction.find(r'lhs_contracting_dim(?:s=\{|ensions":\[)(.*?)[\]}]') or ""
        return (
            2.0 * math.prod(out) * math.prod(left[int(dim)] for dim in re.findall(r"\d+", listed))
        )
    # cuDNN's gradients are described as the convolution whose gradients they are.
    if "convBackwardInput" in instruction.attributes:
        out, left = left, out
    elif "convBackwardFilter" in instruction.attributes:
        out, right = right, out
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
