"""Cutting a batch for accumulation."""

from collections.abc import Iterator

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from zoo._base import UsageError
from zoo._sharding import lengths_of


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


def stacked_microbatches(rows: PyTree, keys: PRNGKeyArray) -> Iterator[tuple[PyTree, PRNGKeyArray]]:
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
