"""Taking a batch in parts, and adding their results up."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from zoo._base import UsageError
from zoo._sharding import constrain_tree, lengths_of


class Measured(NamedTuple):
    """Means over `weight` items, with the loss among the metrics."""

    weight: Float[Array, ""]
    metrics: dict[str, Any]
    grads: PyTree


def accumulated(
    measure: Callable[[PyTree, PRNGKeyArray, PyTree], tuple[Measured, PyTree]],
    params: PyTree,
    batch: PyTree,
    key: PRNGKeyArray,
    model_state: PyTree,
    wanted: int,
    mesh: Mesh,
) -> tuple[Measured, PyTree]:
    """`measure(batch, key, model_state)`, in `wanted` parts. Its gradients are like `params`."""
    rows, shared = eqx.partition(batch, lambda x: x.ndim > 0)
    if (count := microbatch_count(rows, wanted)) == 1:
        measured, model_state = measure(batch, key, model_state)
        return _zero_if_empty(measured), model_state

    def add(carry: tuple[PyTree, PyTree], part: tuple[PyTree, PRNGKeyArray]) -> Any:
        measured, model_state = measure(eqx.combine(part[0], shared), part[1], carry[1])
        weight, metrics, grads = _zero_if_empty(measured)
        total = jax.tree.map(lambda t, g: t + weight.astype(t.dtype) * g, carry[0], grads)
        return (constrain_tree(total, mesh), model_state), (weight, metrics)

    carry, parts = (jax.tree.map(jnp.zeros_like, params), model_state), []
    for stacked in _stacked_microbatches(rows, jax.random.split(key, count)):
        carry, part = jax.lax.scan(add, carry, stacked)
        parts.append(part)
    weights, metrics = jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)
    divisor = jnp.where(weights.sum() == 0, 1, weights.sum())
    metrics = jax.tree.map(
        lambda m: jnp.dot(m.T, weights, precision="highest").T / divisor, metrics
    )
    grads = jax.tree.map(lambda total: (total / divisor).astype(total.dtype), carry[0])
    return Measured(weights.sum(), metrics, grads), carry[1]


def _zero_if_empty(measured: Measured) -> Measured:
    """A mean over no items is often 0/0, which must not reach the weights."""
    return jax.tree.map(lambda x: jnp.where(measured.weight == 0, jnp.zeros_like(x), x), measured)


def microbatch_count(rows: PyTree, wanted: int) -> int:
    lengths = lengths_of(rows)
    if len(lengths) == 1:
        return min(wanted, *lengths)
    if any(length % wanted for length in lengths):
        raise UsageError(
            f"The batch's fields have the lengths {sorted(lengths)}, which accumulation_steps="
            f"{wanted} must all divide: otherwise their means would not add up to the batch's."
        )
    return wanted


def _stacked_microbatches(
    rows: PyTree, keys: PRNGKeyArray
) -> Iterator[tuple[PyTree, PRNGKeyArray]]:
    """One microbatch for each key, in one or two stacks. The first may be one example longer."""
    count = len(keys)
    longer = max(lengths_of(rows), default=0) % count

    def cut_longer(x: Array) -> Array:
        size = len(x) // count + 1
        return x[: longer * size].reshape(longer, size, *x.shape[1:])

    def cut_rest(x: Array) -> Array:
        size = len(x) // count
        return x[longer * (size + 1) :].reshape(count - longer, size, *x.shape[1:])

    if longer:
        yield jax.tree.map(cut_longer, rows), keys[:longer]
    yield jax.tree.map(cut_rest, rows), keys[longer:]
