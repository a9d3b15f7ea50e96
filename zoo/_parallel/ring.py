"""Attention over a sequence that is split along the `context` axis."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PyTree

from zoo._kernels import (
    PADDING,
    Places,
    Ring,
    Visibility,
    attend_blocks,
    block_size,
    kernel_named,
    pad_to_multiple,
    sinks_of_queries,
)


def holders(devices: int, causal: bool) -> list[int]:
    """The device that attends for each of `2 * devices` chunks of the sequence.

    Under a causal mask, late queries see the most keys. So each device takes one early chunk and
    the matching late one, and all do the same work.
    """
    return [min(c, 2 * devices - 1 - c) if causal else c // 2 for c in range(2 * devices)]


def attend_in_ring(
    q: Float[Array, "time heads dim"],
    k: Float[Array, "time kv_heads dim"],
    v: Float[Array, "time kv_heads dim"],
    visibility: Visibility,
    devices: int,
    soft_cap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "time heads dim"]:
    pattern, segments = visibility.pattern, visibility.segments_or_one(len(q), len(k))
    chunk = math.ceil(len(q) / (2 * devices))
    blocks = math.ceil(chunk / min(block_size(2 * chunk), chunk))
    size = math.ceil(chunk / blocks)  # wastes the least padding
    chunks = size * np.arange(2 * devices * blocks).reshape(2 * devices, blocks)
    held = [chunks[np.equal(holders(devices, pattern.causal), i)].ravel() for i in range(devices)]
    pairs = max(pattern.needed_pairs(rows, columns, size) for rows in held for columns in held)
    # A device starts with chunks 2i and 2i + 1. No two even ones have one holder, nor two odd.
    to_holders = [list(enumerate(holders(devices, pattern.causal)[half::2])) for half in range(2)]
    from_holders = [[(holder, home) for home, holder in moves] for moves in to_holders]

    def move(x: Array, moves: list[list[tuple[int, int]]]) -> Array:
        if not pattern.causal:
            return x
        halves = zip(jnp.split(x, 2), moves, strict=True)
        return jnp.concatenate([jax.lax.ppermute(half, "context", to) for half, to in halves])

    def pass_on(tree: PyTree) -> PyTree:
        return jax.lax.ppermute(tree, "context", [(i, (i + 1) % devices) for i in range(devices)])

    def local(*arrays: Array) -> Array:
        q, k, v, sinks, of_queries, of_keys, starts = (move(x, to_holders) for x in arrays)
        rows, columns = (Places(starts, ids.reshape(-1, size)) for ids in (of_queries, of_keys))
        out = attend_blocks(
            q, k, v, sinks, pattern, rows, columns, Ring(pairs, devices, pass_on), soft_cap
        )
        return move(out, from_holders)

    multiple, split = 2 * devices * size, PartitionSpec("context")
    by_token = q, k, v, sinks_of_queries(sinks, q), segments.queries
    arrays = [pad_to_multiple(x, multiple) for x in by_token]
    arrays.append(pad_to_multiple(segments.keys, multiple, PADDING))
    # Only this axis is manual: the compiler still splits the batch, heads and stages.
    ring = jax.shard_map(local, in_specs=split, out_specs=split, axis_names={"context"})
    with kernel_named("blockwise, round a ring"):
        return ring(*arrays, jnp.arange(0, len(arrays[0]), size))[: len(q)]
