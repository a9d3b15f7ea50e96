"""Choosing a weight's integers and scales."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from zoo._kernels.broadcast import widened
from zoo._kernels.quantized.products import LARGEST
from zoo._kernels.quantized.weight import Quantized
from zoo._sharding import Split

_FINER = 16  # the search counts in whole sixteenths, so that it ends alike on any devices


def group_size(inputs: int, split: Split, bits: int) -> int:
    """0 for 8 bits, which are also no larger than groups of under 8 would be.

    A group is within the part of a row that a device has, if up to 8 of them split it, or 24.
    """
    devices = math.gcd(inputs // split.unit, 8) if split.axes[-1] else 1
    size = math.gcd(inputs // devices, 16)
    return size if bits == 4 and size >= 8 else 0


@functools.partial(jax.jit, static_argnums=(1, 2))
def rounded(weight: Float[Array, "*rows in"], split: Split, bits: int) -> Quantized:
    """Each row on its own."""
    scales = jnp.abs(weight).max(-1)
    exact = widened(weight) * (LARGEST / jnp.where(scales == 0, 1, widened(scales)))[..., None]
    if not (group := group_size(weight.shape[-1], split, bits)):
        integers = jnp.round(exact).astype(jnp.int8)
        return Quantized(integers, scales, None, None, split=split, group=0, bits=bits)
    targets = jnp.round(exact * _FINER).astype(jnp.int32).reshape(*scales.shape, -1, group)
    lows, steps = _best_levels(targets)
    levels = _levels(targets, lows, steps).astype(jnp.uint8)
    pairs = levels[..., : group // 2] | levels[..., group // 2 :] << 4
    lows, steps = lows[..., 0].astype(jnp.int8), steps[..., 0].astype(jnp.uint8)
    # A row of zeros is zeros throughout, as is the padding of a table that is read from a file.
    pairs = jnp.where(scales[..., None, None] == 0, 0, pairs)
    lows, steps = (jnp.where(scales[..., None] == 0, 0, x) for x in (lows, steps))
    return Quantized(pairs, scales, lows, steps, split=split, group=group, bits=bits)


def _nearest(numerator: Array, denominator: Any) -> Array:
    return jnp.floor((numerator + denominator / 2) / denominator).astype(jnp.int32)


def _levels(targets: Array, lows: Array, steps: Array) -> Int[Array, "*rows groups size"]:
    highest = jnp.minimum((LARGEST - lows) // steps, 15)
    # Half a count keeps each quotient away from a tie, where rounding might differ.
    quotients = (targets - _FINER * lows + 0.5) / (_FINER * steps)
    return jnp.clip(jnp.round(quotients).astype(jnp.int32), 0, highest)


def _best_levels(targets: Int[Array, "*rows groups size"]) -> tuple[Array, Array]:
    """Of a few steps near the one that spans a group, that with the least squared error."""
    least, most = targets.min(-1, keepdims=True), targets.max(-1, keepdims=True)
    spanning, best = (most - least + 7 * _FINER) // (15 * _FINER), None
    for change in (0, -1, 1):
        steps = jnp.clip(spanning + change, 1, 17)
        lows = jnp.clip(_nearest(least + most - 15 * _FINER * steps, 2 * _FINER), -128, LARGEST)
        misses = targets - _FINER * (lows + steps * _levels(targets, lows, steps))
        shift = _nearest(misses.sum(-1, keepdims=True), _FINER * targets.shape[-1])
        lows = jnp.clip(lows + shift, -128, LARGEST)
        misses = targets - _FINER * (lows + steps * _levels(targets, lows, steps))
        found = (misses * misses).sum(-1, keepdims=True), lows, steps
        if best is not None:
            found = jax.tree.map(functools.partial(jnp.where, found[0] < best[0]), found, best)
        best = found
    return best[1:]  # type: ignore[index]
