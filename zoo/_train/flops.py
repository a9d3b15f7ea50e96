"""Counting the arithmetic in a traced program."""

import math

from jax.extend import core


def count_flops(jaxpr: core.Jaxpr) -> float:
    """Multiplications and additions in products and convolutions, over all devices.

    A scan's body counts as often as it runs; of a conditional, the dearest branch counts.
    """
    return sum(_flops(equation) for equation in jaxpr.eqns)


def _flops(equation: core.JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    if name in ("dot_general", "conv_general_dilated"):
        right, out = equation.invars[1].aval.shape, equation.outvars[0].aval.shape  # type: ignore
        if name == "dot_general":
            summed = math.prod(right[dim] for dim in params["dimension_numbers"][0][1])
            return 2.0 * math.prod(out) * summed
        summed = math.prod(right) // right[params["dimension_numbers"].rhs_spec[0]]
        return 2.0 * math.prod(out) * summed / math.prod(params["lhs_dilation"])
    inner = [count_flops(jaxpr) for jaxpr in core.jaxprs_in_params(params)]
    if name == "cond":
        return max(inner)
    if name == "shard_map":
        return sum(inner) * math.prod(params["mesh"].shape[axis] for axis in _manual_axes(params))
    return sum(inner) * (params["length"] if name == "scan" else 1)


def _manual_axes(params: dict) -> frozenset[str]:
    return params.get("newly_manual_axes") or params.get("manual_axes", frozenset())
