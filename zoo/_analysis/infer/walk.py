"""Walking a trace, into its calls, loops and branches."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from zoo._analysis.infer.graph import Graph, Value
from zoo._analysis.infer.rules import Operation, apply_rule, opaque

_WHILE_TRIPS = 8  # a guess, which only weighs a loop's body against the rest


def walk(graph: Graph, jaxpr: Any, inputs: Sequence[Value], runs: int = 1) -> list[Value]:
    """Adds a program that runs `runs` times to the graph, and gives its results."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> Value:
        """Every device has constants and data whole, so no use of them binds another."""
        value = None if isinstance(variable, core.Literal) else known.get(variable)
        if value is None or not (value.is_activation or value.weights):
            return graph.value(variable.aval, False, False)
        return graph.data(variable.aval) if value.is_data else value

    for equation in jaxpr.eqns:
        operands = [read(variable) for variable in equation.invars]
        known.update(zip(equation.outvars, _results(graph, equation, operands, runs), strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _results(
    graph: Graph, equation: core.JaxprEqn, operands: list[Value], runs: int
) -> list[Value]:
    name, inner = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
    if name in _CONTROL_FLOW:
        return _CONTROL_FLOW[name](graph, equation, operands, runs)
    if len(inner) == 1 and _is_call(equation, inner[0]):
        return walk(graph, inner[0], operands, runs)
    is_activation = any(x.is_activation for x in operands)
    weights = frozenset[str]().union(*(x.weights for x in operands))
    if is_activation and name not in ("add", "sub"):
        graph.not_only_added |= weights
    differentiated = name != "stop_gradient" and any(x.needs_gradient for x in operands)
    results = [
        graph.value(
            out.aval,
            is_activation,
            differentiated and _is_inexact(out.aval),
            () if is_activation else weights,
        )
        for out in equation.outvars
    ]
    if is_activation and not weights and all(x.is_data for x in operands if x.is_activation):
        results = [graph.data(out.aval) for out in equation.outvars]
    operation = Operation(graph, operands, results, equation.params, runs)
    try:
        apply_rule(name, operation)
    except (KeyError, IndexError, ValueError, TypeError, AttributeError):
        opaque(operation)  # a form of it that the rule does not know
    return results


def _is_inexact(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def _is_call(equation: core.JaxprEqn, jaxpr: Any) -> bool:
    def shapes(variables: Sequence[Any]) -> list[Any]:
        return [getattr(variable.aval, "shape", None) for variable in variables]

    inner = getattr(jaxpr, "jaxpr", jaxpr)
    if equation.primitive.name.startswith(("reduce", "scatter", "sort")):  # theirs is for scalars
        return False
    same_operands = shapes(inner.invars) == shapes(equation.invars)
    return same_operands and shapes(inner.outvars) == shapes(equation.outvars)


def _activation(graph: Graph, variable: Any) -> Value:
    return graph.value(variable.aval, True, _is_inexact(variable.aval))


def _loop(
    graph: Graph, body: Any, before: list[Value], start: list[Value], after: list[Value], runs: int
) -> tuple[list[Value], list[Value]]:
    """The carry, and the body's other results. It takes `before`, the carry, and `after`."""
    variables = getattr(body, "jaxpr", body).invars[len(before) : len(before) + len(start)]
    carry = [_activation(graph, variable) for variable in variables]
    results = walk(graph, body, [*before, *carry, *after], runs)
    for value, first, last in zip(carry, start, results, strict=False):
        graph.not_only_added |= first.weights
        graph.join_all(first, value)
        graph.join_all(last, value)
    return carry, results[len(carry) :]


def _count_with_more_dimensions(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.ndim > b.aval.ndim for a, b in zip(outer, inner, strict=True))


def _scan(graph: Graph, equation: core.JaxprEqn, operands: list[Value], runs: int) -> list[Value]:
    body, length = equation.params["jaxpr"], equation.params["length"]
    variables = getattr(body, "jaxpr", body)
    # The sliced operands and the stacked results have a dimension more outside than inside.
    sliced = _count_with_more_dimensions(equation.invars, variables.invars)
    stacked = _count_with_more_dimensions(equation.outvars, variables.outvars)
    carried, first_sliced = len(equation.outvars) - stacked, len(operands) - sliced
    slices = []
    for whole, variable in zip(
        operands[first_sliced:], variables.invars[first_sliced:], strict=True
    ):
        slices.append(
            graph.value(variable.aval, whole.is_activation, whole.needs_gradient, whole.weights)
        )
        graph.join_all(slices[-1], whole, offset=1)
        graph.forward(whole.dims[0], whole, runs * length)
    constants, start = (
        operands[: first_sliced - carried],
        operands[first_sliced - carried : first_sliced],
    )
    results, rows = _loop(graph, body, constants, start, slices, runs * length)
    for row, variable in zip(rows, equation.outvars[carried:], strict=True):
        results.append(whole := _activation(graph, variable))
        graph.join_all(row, whole, offset=1)
        graph.backward(whole.dims[0], whole, runs * length)
    return results


def _while(graph: Graph, equation: core.JaxprEqn, operands: list[Value], runs: int) -> list[Value]:
    first, count = equation.params["cond_nconsts"], equation.params["body_nconsts"]
    constants, start = operands[first : first + count], operands[first + count :]
    return _loop(graph, equation.params["body_jaxpr"], constants, start, [], runs * _WHILE_TRIPS)[0]


def _cond(graph: Graph, equation: core.JaxprEqn, operands: list[Value], runs: int) -> list[Value]:
    results = [_activation(graph, variable) for variable in equation.outvars]
    for branch in equation.params["branches"]:
        for found, result in zip(walk(graph, branch, operands[1:], runs), results, strict=True):
            graph.not_only_added |= found.weights
            graph.join_all(found, result)
    return results


_CONTROL_FLOW = {"scan": _scan, "while": _while, "cond": _cond}
