"""Cross-entropy, and its sum over more logits than should be held at once."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from zoo._base import UsageError
from zoo._kernels.broadcast import widened
from zoo._kernels.selector import current_form, platform
from zoo._sharding import BATCH_AXES, ambient_sizes, count_of

Total = Callable[[PyTree, Array, PyTree], Float[Array, ""]]

# How many logits a device holds at once. On a CPU, few enough to stay in its cache.
_ACCELERATOR_LOGITS, _CPU_LOGITS = 2**27, 2**22


def cross_entropy(
    logits: Float[Array, "*any columns"], labels: Int[Array, "*any"], classes: int
) -> Float[Array, "*any"]:
    """Only sums and maxima run over the classes, so logits split by vocabulary stay split.

    Columns from `classes` on are padding. A label out of range gives NaN.
    """
    if logits.shape[:-1] != labels.shape or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise UsageError(
            f"Logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]}, "
            f"but got {labels.dtype} of shape {labels.shape}."
        )
    logits, labels = logits.astype(jnp.promote_types(logits.dtype, "f4")), labels.astype(jnp.int32)
    column = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    if classes < logits.shape[-1]:
        logits = jnp.where(column < classes, logits, -jnp.inf)
    logits = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    picked = jnp.where(column == labels[..., None], logits, 0).sum(-1)
    loss = jnp.log(jnp.exp(logits).sum(-1)) - picked
    return jnp.where((labels >= 0) & (labels < classes), loss, jnp.nan)


def _chunks_for(rows: int, dim: int, columns: int) -> int:
    if current_form() == "reference" or jax.export.is_symbolic_dim(rows):
        return 1
    on_a_cpu = platform() == "cpu" and current_form() != "accelerator"
    logits = _CPU_LOGITS if on_a_cpu else _ACCELERATOR_LOGITS
    # Each chunk adds to the weight's whole gradient, which is as large as the logits of `dim` rows.
    fewest = dim if on_a_cpu else math.ceil(dim / 4)
    return math.ceil(rows / max(fewest, logits * ambient_sizes().get("tensor", 1) // columns))


def _cut(tree: PyTree, count: int) -> PyTree:
    """From `(groups, rows, ...)` to `(count, groups, fewer rows, ...)`, filled up with zeros."""

    def cut(a: Array) -> Array:
        a = jnp.pad(a, [(0, 0), (0, -a.shape[1] % count), *[(0, 0)] * (a.ndim - 2)])
        return a.reshape(len(a), count, -1, *a.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(cut, tree)


def map_in_chunks(
    function: Callable[[Array, Array, Array], Array],
    x: Float[Array, "groups rows dim"],
    targets: Int[Array, "groups rows"],
    counted: Bool[Array, "groups rows"],
    columns: int,
) -> Float[Array, "groups rows"]:
    """`function(x, targets, counted)`, which is 0 where nothing counts, by chunks of the rows.

    The rows that count come first, and a chunk without any is skipped. The backward pass computes
    each of the others again.
    """
    (groups, rows, dim), sizes = x.shape, ambient_sizes()
    own = max(groups // count_of(BATCH_AXES, sizes), 1)  # of one device
    count = min(_chunks_for(own * rows, dim, columns), rows)
    if count == 1:
        return function(x, targets, counted)

    def skipped(*chunk: Array) -> Array:
        return jnp.zeros_like(jax.eval_shape(function, *chunk))

    @jax.checkpoint
    def of_chunk(chunk: tuple[Array, Array, Array]) -> Array:
        return jax.lax.cond(chunk[2].any(), function, skipped, *chunk)

    def of_all(*arrays: Array) -> Array:
        found = jax.lax.map(of_chunk, _cut(arrays, count))
        return found.swapaxes(0, 1).reshape(groups, -1)[:, :rows]

    if "context" in sizes:  # rows are not moved between devices
        return of_all(x, targets, counted)
    order, take = jnp.argsort(~counted, axis=1, stable=True), jax.vmap(lambda a, at: a[at])
    return take(of_all(*(take(a, order) for a in (x, targets, counted))), order.argsort(axis=1))


def sum_in_chunks(
    total: Total, weights: PyTree, x: Float[Array, "groups rows dim"], data: PyTree, columns: int
) -> Float[Array, ""]:
    """`total(weights, x, data)`, by chunks of the rows of `x` and `data`. The reference takes one.

    Each row makes `columns` logits, and rows of zeros must add nothing. Each chunk is
    differentiated while it is at hand, so unlike rematerialisation this repeats no work.
    """
    if (count := _chunks_for(x.shape[1], x.shape[2], columns)) == 1:
        return total(weights, x, data)
    x, data = _cut((x, data), count)
    # Any other array that it reads, such as a learned temperature, needs its gradient too.
    closed, others = jax.closure_convert(total, weights, *jax.tree.map(lambda a: a[0], (x, data)))

    def of_all(both: tuple[PyTree, list[Array]], x: Array, data: PyTree) -> Array:
        return closed(both[0], x, data, *both[1])

    return _summed(of_all, (weights, others), x, data)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed(total: Total, weights: PyTree, x: Array, data: PyTree) -> Array:
    return jax.lax.map(lambda chunk: total(weights, *chunk), (x, data)).sum()


@_summed.defjvp
def _with_derivative(total: Total, primals: Any, tangents: Any) -> tuple[Array, Array]:
    weights, x, data = primals
    floats, rest = eqx.partition(weights, eqx.is_inexact_array)

    def of_floats(floats: PyTree, x: Array, data: PyTree) -> Array:
        return total(eqx.combine(floats, rest), x, data)

    def add(d_floats: PyTree, chunk: Any) -> tuple[PyTree, Any]:
        value, (more, d_x) = jax.value_and_grad(of_floats, (0, 1))(floats, *chunk)
        return jax.tree.map(lambda d, m: d + m.astype(d.dtype), d_floats, more), (value, d_x)

    zeros = jax.tree.map(lambda a: jnp.zeros_like(widened(a)), floats)
    d_floats, (values, d_x) = jax.lax.scan(add, zeros, (x, data))
    moving = eqx.filter(tangents[0], jax.tree.map(eqx.is_inexact_array, weights)), tangents[1]
    terms = jax.tree.map(lambda d, t: (widened(d) * widened(t)).sum().real, (d_floats, d_x), moving)
    return values.sum(), jnp.asarray(sum(jax.tree.leaves(terms)), values.dtype)
