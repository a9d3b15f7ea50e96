"""Counting the arithmetic in a traced program."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend import core

from zoo._kernels.primitives import jaxprs_in


class Product(NamedTuple):
    """A matrix product or convolution, with its operations over all `runs` and devices."""

    is_convolution: bool
    shapes: list[tuple[int, ...]]  # of its two operands and its result
    flops: float
    runs: int


def products(jaxpr: core.Jaxpr, runs: int = 1) -> Iterator[Product]:
    """A scan's body counts as often as it runs, and so does every branch of a conditional."""
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            variables: list[Any] = [*equation.invars, *equation.outvars]
            _, right, out = shapes = [variable.aval.shape for variable in variables]
            if name == "dot_general":
                summed = math.prod(right[dim] for dim in params["dimension_numbers"][0][1])
            else:
                summed = math.prod(right) / right[params["dimension_numbers"].rhs_spec[0]]
                summed /= math.prod(params["lhs_dilation"])
            yield Product(name != "dot_general", shapes, 2.0 * math.prod(out) * summed * runs, runs)
        times = params["length"] if name == "scan" else 1
        if name == "shard_map":
            manual = params.get("newly_manual_axes") or params.get("manual_axes", ())
            times = math.prod(params["mesh"].shape[axis] for axis in manual)
        for inner in jaxprs_in(equation):
            yield from products(inner, runs * times)


def count_flops(jaxpr: core.Jaxpr) -> float:
    return sum(product.flops for product in products(jaxpr))
