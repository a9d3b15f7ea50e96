"""Giving each device whole sequences of its own examples and heads, as a vendor's kernel needs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from zoo._kernels.attention.visibility import PADDING, Segments, Visibility
from zoo._kernels.leading import with_vmap_dimensions
from zoo._kernels.marks import costing, padded_rows
from zoo._kernels.padding import pad_to_multiple
from zoo._kernels.per_device import on_each_device
from zoo._sharding import ambient_sizes, batch_axes, count_of

# From queries, keys, values and segments, each with one leading dimension for the batch.
Kernel = Callable[[Array, Array, Array, Segments | None], Array]


def axes_for_heads(heads: int) -> tuple[str, ...]:
    """`context` splits the heads too, if it can, and so trades them for the sequence."""
    sizes = ambient_sizes()
    choices = (("tensor", "context"), ("tensor",), ("context",), ())
    present = (tuple(axis for axis in axes if axis in sizes) for axes in choices)
    return next(axes for axes in present if heads % count_of(axes, sizes) == 0)


def attend_by_heads(
    kernel: Kernel,
    q: Float[Array, "time heads size"],
    k: Float[Array, "time kv_heads size"],
    v: Float[Array, "time kv_heads size"],
    segments: Segments | None,
) -> Float[Array, "time heads size"]:
    devices = count_of(axes_for_heads(q.shape[1]), ambient_sizes())
    k, v = (jnp.repeat(x, devices // math.gcd(devices, x.shape[1]), axis=1) for x in (k, v))
    return with_vmap_dimensions(_Split(kernel), (q, k, v, segments), ())


def _merged(inputs: Any, multiple: int = 1) -> Any:
    leading = inputs[0].shape[:-3]

    def merge(x: Array) -> Array:
        return pad_to_multiple(x.reshape(math.prod(leading), *x.shape[len(leading) :]), multiple)

    return jax.tree.map(merge, inputs)


@dataclasses.dataclass(frozen=True)
class _Split:
    kernel: Kernel

    def __call__(self, inputs: Any, _: Any) -> Float[Array, "*batch time heads size"]:
        sizes, shape = ambient_sizes(), inputs[0].shape
        rows = batch_axes(sizes)
        by_heads = PartitionSpec(rows or None, None, axes_for_heads(shape[-2]) or None)
        in_specs = by_heads, by_heads, by_heads, PartitionSpec(rows or None)
        count, merged = math.prod(shape[:-3]), _merged(inputs, count_of(rows, sizes))
        with padded_rows(count, len(merged[0])):
            out = on_each_device(self._local, in_specs, by_heads)(*merged)
        return out[:count].reshape(shape)

    def _local(self, *inputs: Any) -> Array:
        """A pipeline maps even this over its stages, which the kernel must not see."""
        return with_vmap_dimensions(self._of_any_batch, inputs, ())

    def _of_any_batch(self, inputs: Any, _: Any) -> Array:
        return self.kernel(*_merged(inputs)).reshape(inputs[0].shape)


def padded_for(
    multiple: int, q: Array, k: Array, v: Array, visibility: Visibility
) -> tuple[Array, Array, Array, Segments | None]:
    length, segments = len(q), visibility.segments
    if length % multiple and not visibility.pattern.causal:  # the padding must be hidden
        segments = visibility.segments_or_one(length, length)
    if segments is not None:
        of_keys = pad_to_multiple(segments.keys, multiple, PADDING)
        segments = Segments(pad_to_multiple(segments.queries, multiple), of_keys)
    q, k, v = (pad_to_multiple(x, multiple) for x in (q, k, v))
    return q, k, v, segments


def counted(attend: Callable[..., Array], product: float, backward: float, *inputs: Any) -> Array:
    """`attend(q, k, v, segments)`, for a kernel that states no cost.

    It has two products forward, and each of its calls backward has `backward` of them.
    """

    @jax.custom_vjp
    def run(q: Array, k: Array, v: Array, segments: Any) -> Array:
        with costing(2 * product):
            return attend(q, k, v, segments)

    def forward(q: Array, k: Array, v: Array, segments: Any) -> Any:
        with costing(2 * product):
            return jax.vjp(lambda *arrays: attend(*arrays, segments), q, k, v)

    def pull(pull_back: Any, d_out: Array) -> Any:
        with costing(backward * product):
            return *pull_back(d_out), None

    run.defvjp(forward, pull)
    return run(*inputs)
