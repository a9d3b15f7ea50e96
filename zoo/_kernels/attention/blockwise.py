"""Exact attention a block of scores at a time, on one device or round a ring of them.

The forward pass keeps a running maximum and sum for each query. The backward pass computes each
block's scores again from those, so neither holds more than one block.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from zoo._kernels.attention.visibility import PADDING, Pattern, Visibility
from zoo._kernels.gradient import with_gradient
from zoo._kernels.padding import pad_to_multiple

_HIDDEN = -1e30


class Ring(NamedTuple):
    """The devices that hold keys, and a function that passes a tree on to the next of them."""

    pairs: int | None  # the most pairs of blocks that one of them needs in a turn, if that is known
    size: int = 1
    pass_on: Callable[[PyTree], PyTree] = lambda tree: tree


class Places(NamedTuple):
    """Of each block: the index of its first token, and the segments of all."""

    starts: Int[Array, " blocks"]
    segments: Int[Array, "blocks size"]


Queries = Float[Array, "blocks kv_heads group size dim"]
Keys = Float[Array, "blocks kv_heads size dim"]
Sinks = Float[Array, "blocks kv_heads group size 1"]


def _wide(x: Array) -> Any:
    """The type that sums are kept in."""
    return jnp.promote_types(x.dtype, jnp.float32)


def _product(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a.astype(b.dtype), b, preferred_element_type=_wide(b))


def soft_capped(scores: Array, cap: float | None) -> Array:
    return scores if cap is None else cap * jnp.tanh(scores / cap)


def _scores(q: Array, k: Array, soft_cap: float | None) -> Array:
    return soft_capped(_product("hgqd,hkd->hgqk", q, k) * q.shape[-1] ** -0.5, soft_cap)


def _seen(pattern: Pattern, rows: Places, columns: Places) -> Bool[Array, "1 1 size size"]:
    index = jnp.arange(len(rows.segments))
    seen = pattern.allows(rows.starts - columns.starts + index[:, None] - index[None, :])
    return (seen & (rows.segments[:, None] == columns.segments[None, :]))[None, None]


def _sweep(
    pattern: Pattern,
    ring: Ring,
    visit: Callable[..., tuple[PyTree, PyTree]],
    rows: tuple[Places, PyTree, PyTree],
    columns: tuple[Places, PyTree, PyTree],
) -> tuple[PyTree, PyTree]:
    """Visits every pair of blocks that the pattern does not hide, and returns both sides' sums.

    Each side is (places, data, sums), by block. The columns travel round the ring, sums and all.
    """
    size = rows[0].segments.shape[1]

    def turn(both: Any, _: None = None) -> tuple[Any, None]:
        rows, columns = both
        needed = pattern.allows_any(rows[0].starts[:, None] - columns[0].starts[None], size)
        # The needed ones first, so that no step has a condition. A further one adds nothing.
        order = jnp.argsort(~needed.ravel(), stable=True)

        def pair(number: Array, sums: Any) -> Any:
            at = jnp.divmod(order[number], needed.shape[1])
            sides = (*rows[:2], sums[0]), (*columns[:2], sums[1])
            return tuple(map(_with_block, sums, visit(*map(_block, sides, at)), at))

        count = needed.sum() if ring.pairs is None else ring.pairs
        sums = jax.lax.fori_loop(0, count, pair, (rows[2], columns[2]))
        return ((*rows[:2], sums[0]), ring.pass_on((*columns[:2], sums[1]))), None

    both = rows, columns
    rows, columns = (turn(both) if ring.size == 1 else jax.lax.scan(turn, both, length=ring.size))[
        0
    ]
    return rows[2], columns[2]


def _block(tree: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, False), tree)


def _with_block(tree: PyTree, block: PyTree, index: Array) -> PyTree:
    return jax.tree.map(
        lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, index, 0), tree, block
    )


def _forward(
    pattern: Pattern,
    soft_cap: float | None,
    ring: Ring,
    q: Queries,
    k: Keys,
    v: Keys,
    sinks: Sinks,
    rows: Places,
    columns: Places,
) -> Any:
    def visit(row: Any, column: Any) -> tuple[PyTree, None]:
        (at, q, (most, total, out)), (other, (k, v), _) = row, column
        seen = _seen(pattern, at, other)
        scores = jnp.where(seen, _scores(q, k, soft_cap), _HIDDEN)
        new = jnp.maximum(most, scores.max(-1, keepdims=True))
        weights, fading = jnp.where(seen, jnp.exp(scores - new), 0), jnp.exp(most - new)
        out = fading * out + _product("hgqk,hkd->hgqd", weights, v)
        return (new, fading * total + weights.sum(-1, keepdims=True), out), None

    # Tied to q, or a scan over layers would hoist the masks, which they share, and store them all.
    q, rows, columns = jax.lax.optimization_barrier((q, rows, columns))
    zeros = jnp.zeros_like(q, _wide(q))
    sums = zeros[..., :1] + sinks, zeros[..., :1] + 1, zeros  # a sink is a key with no value
    (most, total, out), _ = _sweep(pattern, ring, visit, (rows, q, sums), (columns, (k, v), None))
    out = (out / total).astype(q.dtype)
    return out, (out, most + jnp.log(total))


def _backward(
    pattern: Pattern,
    soft_cap: float | None,
    ring: Ring,
    q: Queries,
    k: Keys,
    v: Keys,
    sinks: Sinks,
    rows: Places,
    columns: Places,
    saved: tuple[Queries, Array],
    d_out: Queries,
) -> tuple[Queries, Keys, Keys, Sinks]:
    out, log_total = saved

    def visit(row: Any, column: Any) -> tuple[PyTree, PyTree]:
        (at, (q, d_out, log_total, mean), d_q), (other, (k, v), (d_k, d_v)) = row, column
        seen, scores = _seen(pattern, at, other), _scores(q, k, soft_cap)
        weights = jnp.where(seen, jnp.exp(jnp.where(seen, scores, _HIDDEN) - log_total), 0)
        d_scores = weights * (_product("hgqd,hkd->hgqk", d_out, v) - mean) * q.shape[-1] ** -0.5
        if soft_cap is not None:
            d_scores *= 1 - (scores / soft_cap) ** 2
        d_k += _product("hgqk,hgqd->hkd", d_scores, q)
        d_v += _product("hgqk,hgqd->hkd", weights, d_out)
        return d_q + _product("hgqk,hkd->hgqd", d_scores, k), (d_k, d_v)

    d_out, rows, columns = jax.lax.optimization_barrier((d_out, rows, columns))
    mean = (out.astype(_wide(out)) * d_out).sum(-1, keepdims=True)
    d_q, d_k, d_v = (jnp.zeros_like(x, _wide(x)) for x in (q, k, v))
    d_q, (d_k, d_v) = _sweep(
        pattern,
        ring,
        visit,
        (rows, (q, d_out, log_total, mean), d_q),
        (columns, (k, v), (d_k, d_v)),
    )
    d_sinks = -jnp.exp(sinks - log_total) * mean
    return d_q.astype(q.dtype), d_k.astype(k.dtype), d_v.astype(v.dtype), d_sinks


def sinks_of_queries(
    sinks: Float[Array, " heads"] | None, q: Float[Array, "time heads dim"]
) -> Float[Array, "time heads 1"]:
    """Without any, ones that draw nothing."""
    zeros = jnp.zeros_like(q[..., :1], _wide(q))
    return zeros + (_HIDDEN if sinks is None else sinks[None, :, None].astype(zeros.dtype))


def block_size(length: int) -> int:
    return min(max(length // 8, 128), 512, length)


def attend_blocks(
    q: Float[Array, "time heads dim"],
    k: Float[Array, "keys kv_heads dim"],
    v: Float[Array, "keys kv_heads dim"],
    sinks: Float[Array, "time heads 1"],
    pattern: Pattern,
    rows: Places,
    columns: Places,
    ring: Ring,
    soft_cap: float | None,
) -> Float[Array, "time heads dim"]:
    """For sequences that are already padded to whole blocks."""
    size, kv_heads, dim = rows.segments.shape[1], *k.shape[1:]
    blocks, sinks = (
        x.reshape(-1, size, kv_heads, q.shape[1] // kv_heads, x.shape[-1]).transpose(0, 2, 3, 1, 4)
        for x in (q, sinks)
    )
    k, v = (x.reshape(-1, size, kv_heads, dim).swapaxes(1, 2) for x in (k, v))
    forward = functools.partial(_forward, pattern, soft_cap, ring)
    backward = functools.partial(_backward, pattern, soft_cap, ring)
    out = with_gradient(forward, backward, (blocks, k, v, sinks), (rows, columns))
    return out.transpose(0, 3, 1, 2, 4).reshape(q.shape)


def attend_blockwise(
    q: Float[Array, "time heads dim"],
    k: Float[Array, "keys kv_heads dim"],
    v: Float[Array, "keys kv_heads dim"],
    visibility: Visibility,
    soft_cap: float | None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "time heads dim"]:
    """On one device."""
    size, segments = block_size(len(q)), visibility.segments_or_one(len(q), len(k))
    rows = Places(
        visibility.start + jnp.arange(0, len(q), size),
        pad_to_multiple(segments.queries, size).reshape(-1, size),
    )
    columns = Places(
        jnp.arange(0, len(k), size), pad_to_multiple(segments.keys, size, PADDING).reshape(-1, size)
    )
    pairs = None
    if isinstance(visibility.start, int):
        starts = visibility.start + np.arange(0, len(q), size), np.arange(0, len(k), size)
        pairs = visibility.pattern.needed_pairs(*starts, size)
    length, (q, k, v) = len(q), (pad_to_multiple(x, size) for x in (q, k, v))
    arrays = q, k, v, sinks_of_queries(sinks, q)
    return attend_blocks(*arrays, visibility.pattern, rows, columns, Ring(pairs), soft_cap)[:length]
