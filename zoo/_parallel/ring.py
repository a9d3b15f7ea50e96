"""Attention over a sequence that is split along the `context` axis."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from zoo._parallel.blockwise import PADDING, Pattern, Places, attend_blocks, block_size, padded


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
    pattern: Pattern,
    segments: tuple[Int[Array, " time"], Int[Array, " time"]],
    devices: int,
) -> Float[Array, "time heads dim"]:
    chunk = -(-len(q) // (2 * devices))
    size = -(-chunk // -(-chunk // min(block_size(2 * chunk), chunk)))  # wastes the least padding
    # A device starts with chunks 2i and 2i + 1. No two even ones have one holder, nor two odd.
    moves = [list(enumerate(holders(devices, pattern.causal)[half::2])) for half in range(2)]

    def moved(x: Array, back: bool = False) -> Array:
        if not pattern.causal:
            return x
        halves = zip(jnp.split(x, 2), moves, strict=True)
        step = -1 if back else 1
        return jnp.concatenate(
            [jax.lax.ppermute(h, "context", [p[::step] for p in m]) for h, m in halves]
        )

    def local(*arrays: Array) -> Array:
        q, k, v, of_queries, of_keys, starts = map(moved, arrays)
        rows, columns = (Places(starts, ids.reshape(-1, size)) for ids in (of_queries, of_keys))
        return moved(attend_blocks(q, k, v, pattern, rows, columns, devices), back=True)

    multiple, split = 2 * devices * size, PartitionSpec("context")
    arrays = [padded(x, multiple) for x in (q, k, v, segments[0])] + [
        padded(segments[1], multiple, PADDING)
    ]
    # Only this axis is manual: the compiler still splits the batch, heads and stages.
    ring = jax.shard_map(
        local, in_specs=split, out_specs=split, axis_names={"context"}, check_vma=False
    )
    return ring(*arrays, jnp.arange(0, len(arrays[0]), size))[: len(q)]
