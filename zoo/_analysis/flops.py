"""Counting the arithmetic in a traced program."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from zoo._kernels import cost_in, jaxprs_in, real_share_in, share_in

_STATING_THEIR_COST = ("while", "pallas_call", "ragged_dot_general")


class Product(NamedTuple):
    """A product, convolution or kernel, with its operations over all `runs` and devices."""

    is_convolution: bool
    shapes: list[tuple[int, ...]]  # of its operands and its result
    flops: float
    runs: int
    scopes: str
    depthwise_kernel: tuple[int, ...] | None  # if it is the gradient of one: its spatial shape


def products(
    jaxpr: core.Jaxpr, runs: int = 1, around: str = "", in_scan: bool = False
) -> Iterator[Product]:
    """A scan's body counts as often as it runs, and so does every branch of a conditional."""
    for equation in _needed(jaxpr):
        name, params = equation.primitive.name, equation.params
        scopes = f"{around}/{equation.source_info.name_stack}"
        if (flops := _flops(equation, scopes)) is not None:
            shapes = [variable.aval.shape for variable in (*equation.invars, *equation.outvars)]
            yield Product(
                name == "conv_general_dilated",
                shapes,
                flops * runs * share_in(scopes) * real_share_in(scopes),
                runs,
                scopes,
                _depthwise_kernel(equation),
            )
            continue
        times, inside = params["length"] if name == "scan" else 1, jaxprs_in(equation)
        if name == "shard_map":
            manual = params.get("newly_manual_axes") or params.get("manual_axes", ())
            times = math.prod(params["mesh"].shape[axis] for axis in manual)
        if params.get("branches_platforms"):  # only one is compiled; the last is for any platform
            inside = inside[-1:]
        # Outside a scan, the compiler reuses what such a checkpoint asks to compute again.
        reuses = params.get("prevent_cse") is False and not in_scan
        for inner in inside:
            for product in products(inner, runs * times, scopes, in_scan or name == "scan"):
                if not reuses or "rematted_computation" not in product.scopes:
                    yield product


def _needed(jaxpr: core.Jaxpr) -> list[Any]:
    """The equations that the results depend on."""
    used, needed = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not used.isdisjoint(map(id, equation.outvars)):
            used.update(map(id, equation.invars))
            needed.append(equation)
    return needed[::-1]


def _depthwise_kernel(equation: Any) -> tuple[int, ...] | None:
    if (groups := equation.params.get("batch_group_count", 1)) == 1:
        return None
    out, layout = equation.outvars[0].aval.shape, equation.params["dimension_numbers"].out_spec
    if (out[layout[0]], out[layout[1]]) != (1, groups):
        return None
    return tuple(out[dim] for dim in layout[2:])


def _flops(equation: Any, scopes: str) -> float | None:
    name, params = equation.primitive.name, equation.params
    if name in _STATING_THEIR_COST:
        return cost_in(scopes)
    if name not in ("dot_general", "conv_general_dilated"):
        return None
    left, right, out = (variable.aval.shape for variable in (*equation.invars, *equation.outvars))
    if name == "dot_general":
        summed = params["dimension_numbers"][0][1]
        return 2.0 * math.prod(out) * math.prod(right[dim] for dim in summed)
    of_left, of_right, of_out = params["dimension_numbers"]
    flops = 2.0 * out[of_out[0]] * out[of_out[1]] * right[of_right[1]]
    for i, (before, _) in enumerate(params["padding"]):
        flops *= taps_on_input(
            inputs=left[of_left[2 + i]],
            outputs=out[of_out[2 + i]],
            taps=right[of_right[2 + i]],
            stride=params["window_strides"][i],
            before=before,
            input_gap=params["lhs_dilation"][i],
            tap_gap=params["rhs_dilation"][i],
        )
    return flops


def taps_on_input(
    *, inputs: int, outputs: int, taps: int, stride: int, before: int, input_gap: int, tap_gap: int
) -> int:
    """Along one dimension of a convolution: how often a tap meets input, not padding or a gap."""
    at = np.add.outer(np.arange(outputs) * stride - before, np.arange(taps) * tap_gap)
    return int(((at >= 0) & (at % input_gap == 0) & (at // input_gap < inputs)).sum())
