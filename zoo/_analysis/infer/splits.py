"""From a model and its loss to annotations."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from zoo._analysis.infer.graph import Dim, Graph, Value
from zoo._analysis.infer.search import choose
from zoo._analysis.infer.walk import walk
from zoo._base import Loss, check_count
from zoo._kernels import using
from zoo._sharding import (
    Leaf,
    Split,
    any_mesh,
    arrays_in,
    as_arrays,
    parts_of,
    shape_of,
    weights_in,
    with_arrays,
)
from zoo._train import call_loss
from zoo.nn import build_global_tables, has_global_tables


def infer_splits(
    model: PyTree,
    loss_fn: Callable[..., Any],
    batch: PyTree,
    model_state: PyTree = None,
    *,
    tensor: int = 2,
) -> dict[str, Split]:
    """Annotations for any Equinox model, found by tracing its loss. Nothing is compiled.

    They aim for the least arithmetic on each device, with little communication. A poor guess costs
    time, and never correctness. The model's own splits are kept, and biases stay replicated.

    Args:
        model: real, or shapes from `eqx.filter_eval_shape`.
        loss_fn: as in `Trainer`.
        batch: one batch, real or as shapes.
        model_state: the model's `eqx.nn.State`, if it has one.
        tensor: only sizes that this divides are split. Give the size of your `tensor` axis.

    Returns:
        The split of each weight that is not replicated, by its path, for `zoo.annotate`.

    Example:
        `model = zoo.annotate(model, zoo.infer_splits(model, loss_fn, batch))`
    """
    check_count("tensor", tensor, 2)
    graph, leaves = Graph(tensor), weights_in(model)
    jaxpr = _trace(model, loss_fn, as_arrays(batch), model_state)
    avals = [variable.aval for variable in jaxpr.jaxpr.invars]
    weights = [
        graph.value(aval, False, _is_trained(leaf), [leaf.path])
        for leaf, aval in zip(leaves, avals, strict=False)
    ]
    walk(graph, jaxpr, weights + [graph.data(aval) for aval in avals[len(leaves) :]])
    graph.finish()

    given, options = set(), {}
    in_modules = tuple(f"{path}." if path else "" for path in parts_of(model, eqx.Module))
    for leaf, value in zip(leaves, weights, strict=True):
        named = zip(value.dims[::-1], leaf.split.groups[::-1], strict=False)
        given |= {graph.find(dim) for dim, axes in named if "tensor" in axes}
        if leaf.path.startswith(in_modules) and _is_candidate(leaf, graph):
            options[leaf.path] = _splittable(leaf, value, graph)
    chosen = choose(graph, {dim for dims in options.values() for dim in dims.values()}, given)
    splits = {leaf.path: _split(leaf, options.get(leaf.path, {}), chosen, graph) for leaf in leaves}
    return {path: split for path, split in splits.items() if any(split.axes)}


def _trace(model: PyTree, loss_fn: Callable[..., Any], batch: PyTree, model_state: PyTree) -> Any:
    """With the model's arrays as the first inputs."""
    key, step = jax.eval_shape(lambda: (jax.random.key(0), jnp.int32(0)))
    arguments = model, batch, key, model_state, step

    def loss(arrays: list[Any]) -> Any:
        result = call_loss(loss_fn, *with_arrays(arguments, arrays))
        return result.value if isinstance(result, Loss) else result

    shapes = [shape_of(x) for x in arrays_in(arguments)]
    if has_global_tables(model):
        build_global_tables(loss, shapes)
    with using("reference"), any_mesh():  # which a layer's own shard_map needs
        return jax.make_jaxpr(loss)(shapes)


def _is_trained(leaf: Leaf) -> bool:
    return jnp.issubdtype(leaf.value.dtype, jnp.inexact) and not leaf.is_state


def _is_candidate(leaf: Leaf, graph: Graph) -> bool:
    """A bias is a field of that name, or any vector that is only ever added."""
    is_vector = sum(size > 1 for size in leaf.shape[leaf.layer_axes :]) == 1
    is_bias = leaf.is_bias or (is_vector and leaf.path not in graph.not_only_added)
    return _is_trained(leaf) and not any(leaf.split.axes) and not is_bias


def _splittable(leaf: Leaf, value: Value, graph: Graph) -> dict[int, Dim]:
    """The class of each dimension that the devices divide."""
    return {
        i: graph.find(dim)
        for i, dim in enumerate(value.dims)
        if i >= leaf.stacks and graph.blocks(dim) % graph.devices == 0
    }


def _split(leaf: Leaf, options: dict[int, Dim], chosen: set[Dim], graph: Graph) -> Split:
    if not (dims := [i for i, dim in options.items() if dim in chosen]):
        return leaf.split
    # Of two, the longer: then the activation that moves is the narrower one.
    best = max(dims, key=lambda i: leaf.shape[i])
    first = leaf.layer_axes if best >= leaf.layer_axes else leaf.stacks
    axes = ["tensor" if i == best else None for i in range(first, len(leaf.shape))]
    return Split(*axes, unit=leaf.shape[best] // graph.blocks(options[best]))
