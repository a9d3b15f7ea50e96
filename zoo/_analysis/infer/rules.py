"""What each of JAX's operations does to its operands' dimensions, and what a split costs there.

The trace is of the forward pass. A rule adds the backward pass's costs itself: where an operand
is used on every device, its gradient is a sum over them.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from zoo._analysis.infer.graph import Graph, Saving, Value


class Operation(NamedTuple):
    graph: Graph
    operands: list[Value]
    results: list[Value]
    params: Mapping[str, Any]
    runs: int

    def add_product(self, left: Value, right: Value, terms: float, dims: list[int]) -> None:
        """Each result is a sum of `terms` products. A split of any of `dims` shares the work."""
        passes = 1 + left.needs_gradient + right.needs_gradient
        flops = 2 * math.prod(self.results[0].shape) * terms * passes * self.runs
        self.graph.savings.append(Saving(tuple(dims), flops))
        self.graph.product_bytes += self.results[0].bytes * self.runs


def apply_rule(name: str, op: Operation) -> None:
    if name in _RULES:
        _RULES[name](op)
    elif name not in _OPAQUE and _is_elementwise(op):
        _elementwise(op)
    elif name not in _OPAQUE and [x.shape for x in op.operands] == [x.shape for x in op.results]:
        for operand, result in zip(op.operands, op.results, strict=True):  # it passes them on
            op.graph.join_all(operand, result)
    else:
        opaque(op)


def opaque(op: Operation) -> None:
    """An operation that we know nothing of gets its operands whole, and its results' gradients."""
    for operand in op.operands:
        for dim in operand.dims:
            op.graph.forward(dim, operand, op.runs)
    for result in op.results:
        for dim in result.dims:
            op.graph.backward(dim, result, op.runs)


def _is_elementwise(op: Operation) -> bool:
    shapes = {result.shape for result in op.results}
    if len(shapes) != 1:
        return False
    shape = shapes.pop()
    return all(
        not x.shape
        or (
            len(x.shape) == len(shape)
            and all(n in (1, m) for n, m in zip(x.shape, shape, strict=True))
        )
        for x in op.operands
    )


def _elementwise(op: Operation) -> None:
    for result in op.results:
        for operand in op.operands:
            for i, dim in enumerate(result.dims):
                if operand.shape and operand.shape[i] > 1:
                    op.graph.join(operand, i, result, i)
                else:
                    op.graph.backward(dim, operand, op.runs)


def _follow(op: Operation, source: Value, result: Value, places: Mapping[int, int]) -> None:
    """`places` maps dimensions of the source to the result's. Others are summed, or repeated."""
    for i, dim in enumerate(source.dims):
        if i in places:
            op.graph.join(source, i, result, places[i])
        else:
            op.graph.forward(dim, result, op.runs)
    carried = {j for i, j in places.items() if source.shape[i] > 1}
    for j, dim in enumerate(result.dims):
        if j not in carried:
            op.graph.backward(dim, source, op.runs)


def _others(rank: int, excluded: Collection[int]) -> list[int]:
    return [i for i in range(rank) if i not in excluded]


def _in_order(dims: list[int], start: int = 0) -> dict[int, int]:
    return {dim: start + i for i, dim in enumerate(dims)}


def _broadcast(op: Operation) -> None:
    _follow(op, op.operands[0], op.results[0], dict(enumerate(op.params["broadcast_dimensions"])))


def _transpose(op: Operation) -> None:
    _follow(op, op.operands[0], op.results[0], _in_order(op.params["permutation"]))


def _reduce(op: Operation) -> None:
    axes = op.params.get("axes", op.params.get("dimensions"))
    for operand, result in zip(op.operands, op.results, strict=False):
        _follow(op, operand, result, _in_order(_others(len(operand.shape), axes)))


def _dot(op: Operation) -> None:
    (left, right), result = op.operands[:2], op.results[0]
    summed, batch = op.params["dimension_numbers"]
    start = len(batch[0])
    for side, operand in enumerate((left, right)):
        free = _others(len(operand.shape), [*summed[side], *batch[side]])
        _follow(op, operand, result, _in_order(batch[side]) | _in_order(free, start))
        start += len(free)
    for i, j in zip(*summed, strict=True):
        op.graph.join(left, i, right, j)
    terms = math.prod(left.shape[i] for i in summed[0])
    op.add_product(left, right, terms, [*left.dims, *right.dims])


def _convolution(op: Operation) -> None:
    (x, kernel), y, graph = op.operands, op.results[0], op.graph
    of_x, of_kernel, of_y = op.params["dimension_numbers"]
    groups = op.params["feature_group_count"]
    if op.params["batch_group_count"] > 1:
        return opaque(op)
    graph.join(x, of_x[0], y, of_y[0])
    graph.backward(y.dims[of_y[0]], kernel, op.runs)
    graph.join(kernel, of_kernel[0], y, of_y[1])
    if groups == 1:
        graph.join(x, of_x[1], kernel, of_kernel[1])
        graph.forward(x.dims[of_x[1]], y, op.runs)
        graph.backward(y.dims[of_y[1]], x, op.runs)
    else:  # whole groups go to each device, and nothing moves
        graph.join(x, of_x[1], y, of_y[1])
        graph.limit_blocks(y.dims[of_y[1]], groups)
        graph.forbid(kernel.dims[of_kernel[1]])
    for i, k, j in zip(of_x[2:], of_kernel[2:], of_y[2:], strict=True):
        graph.forbid(kernel.dims[k])
        graph.join_moved(x, i, y, j, op.runs)
    terms = (
        math.prod(kernel.shape) / kernel.shape[of_kernel[0]] / math.prod(op.params["lhs_dilation"])
    )
    op.add_product(x, kernel, terms, [*y.dims, x.dims[of_x[1]]])


def _reshaped_groups(
    old: tuple[int, ...], new: tuple[int, ...]
) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and new dimensions that hold the same elements."""
    left, right = ([i for i, size in enumerate(shape) if size > 1] for shape in (old, new))
    while left:
        ours, theirs = [left.pop(0)], [right.pop(0)]
        while (a := math.prod(old[i] for i in ours)) != (b := math.prod(new[j] for j in theirs)):
            if a < b:
                ours.append(left.pop(0))
            else:
                theirs.append(right.pop(0))
        yield ours, theirs


def _reshape(op: Operation) -> None:
    """Only the major factor of a run keeps its split."""
    source, result = op.operands[0], op.results[0]
    transposes = "new_sizes" in op.params and op.params["dimensions"] is not None
    if 0 in source.shape or transposes:
        return opaque(op)
    for old, new in _reshaped_groups(source.shape, result.shape):
        op.graph.join(source, old[0], result, new[0])
        for i in old[1:]:
            op.graph.forward(source.dims[i], source, op.runs)
        for j in new[1:]:
            op.graph.backward(result.dims[j], result, op.runs)


def _cut(op: Operation) -> None:
    """Slices, pads, concatenations and the like: a dimension whose size changes is moved."""
    for result in op.results:
        for operand in (x for x in op.operands if len(x.shape) == len(result.shape)):
            for i, (old, new) in enumerate(zip(operand.shape, result.shape, strict=True)):
                if old == new:
                    op.graph.join(operand, i, result, i)
                else:
                    op.graph.join_moved(operand, i, result, i, op.runs)


def _along(
    axes_of: Callable[[Mapping[str, Any], int], Collection[int]],
) -> Callable[[Operation], None]:
    """For an operation that needs some dimensions whole, such as a sort or an FFT."""

    def rule(op: Operation) -> None:
        for operand in op.operands:
            axes = axes_of(op.params, len(operand.shape))
            for result in op.results:
                for i in range(len(operand.shape)):
                    if i in axes:
                        op.graph.forward(operand.dims[i], operand, op.runs)
                        op.graph.backward(result.dims[i], result, op.runs)
                    else:
                        op.graph.join(operand, i, result, i)

    return rule


def _stack(op: Operation) -> None:
    places = dict(enumerate(_others(len(op.results[0].shape), [op.params["axis"]])))
    for operand in op.operands:
        _follow(op, operand, op.results[0], places)


def _unstack(op: Operation) -> None:
    places = _in_order(_others(len(op.operands[0].shape), [op.params["axis"]]))
    for result in op.results:
        _follow(op, op.operands[0], result, places)


def _gather(op: Operation) -> None:
    (table, indices), result, numbers = op.operands, op.results[0], op.params["dimension_numbers"]
    batch = _others(len(result.shape), numbers.offset_dims)
    for i, j in enumerate(batch):
        op.graph.join(indices, i, result, j)
    kept = _others(
        len(table.shape), [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    )
    windows = zip(kept, numbers.offset_dims, strict=True)
    places = {i: j for i, j in windows if table.shape[i] == result.shape[j]}
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    _follow(op, table, result, places | {i: batch[j] for i, j in paired})


def _scatter(op: Operation) -> None:
    (table, indices, updates), result = op.operands, op.results[0]
    numbers = op.params["dimension_numbers"]
    op.graph.join_all(table, result)
    batch = _others(len(updates.shape), numbers.update_window_dims)
    for i, j in enumerate(batch):
        op.graph.join(indices, i, updates, j)
    kept = _others(
        len(table.shape), [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    )
    windows = zip(numbers.update_window_dims, kept, strict=True)
    places = {j: i for j, i in windows if updates.shape[j] == table.shape[i]}
    paired = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    _follow(op, updates, result, places | {batch[j]: i for i, j in paired})


_RULES: dict[str, Callable[[Operation], None]] = {
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "reshape": _reshape,
    "squeeze": _reshape,
    "stack": _stack,
    "unstack": _unstack,
    "gather": _gather,
    "rev": _along(lambda params, rank: params["dimensions"]),
    "sort": _along(lambda params, rank: [params["dimension"]]),
    "top_k": _along(lambda params, rank: [params.get("axis", -1) % rank]),
    "fft": _along(lambda params, rank: range(rank - len(params["fft_lengths"]), rank)),
}
_RULES |= dict.fromkeys(["argmax", "argmin", "reduce", "reduce_sum", "reduce_prod"], _reduce)
_RULES |= dict.fromkeys(["reduce_max", "reduce_min", "reduce_and", "reduce_or"], _reduce)
_RULES |= dict.fromkeys(["slice", "dynamic_slice", "dynamic_update_slice", "pad"], _cut)
_RULES |= dict.fromkeys(["concatenate", "split", "tile", "reduce_window"], _cut)
_RULES |= dict.fromkeys(["reduce_window_sum", "reduce_window_max", "reduce_window_min"], _cut)
_RULES |= dict.fromkeys(["scatter", "scatter-add", "scatter-mul", "scatter-max"], _scatter)
_RULES |= dict.fromkeys(
    ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"],
    _along(lambda params, rank: [params["axis"]]),
)
# By their shapes these look elementwise, but they are not.
_OPAQUE = {"cholesky", "triangular_solve", "tridiagonal_solve", "qr", "householder_product"}
_OPAQUE |= {"pure_callback", "io_callback", "ffi_call", "pallas_call", "custom_linear_solve"}
