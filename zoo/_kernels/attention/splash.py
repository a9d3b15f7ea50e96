"""Attention by JAX's fused kernel for TPUs. Anywhere else it is interpreted, to be checked."""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from zoo._kernels.attention.visibility import PADDING, Pattern, Segments, Visibility
from zoo._kernels.broadcast import widened
from zoo._kernels.leading import with_vmap_dimensions
from zoo._kernels.marks import costing
from zoo._kernels.padding import pad_to_multiple
from zoo._kernels.per_device import on_each_device
from zoo._kernels.selector import when_compiled
from zoo._sharding import ambient_sizes, batch_axes, count_of

_BLOCKS = (512, 256, 128)  # tokens; the kernel takes multiples of the last
_BLOCK_NAMES = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")


def attend_by_splash(
    q: Float[Array, "time heads size"],
    k: Float[Array, "time kv_heads size"],
    v: Float[Array, "time kv_heads size"],
    visibility: Visibility,
    soft_cap: float | None,
) -> Float[Array, "time heads size"]:
    """A query that sees no key gives anything, not zeros."""
    length, segments = len(q), visibility.segments
    if length % _BLOCKS[-1] and not visibility.pattern.causal:  # the padding must be hidden
        segments = visibility.segments_or_one(length, length)
    if segments is not None:
        segments = Segments(
            pad_to_multiple(segments.queries, _BLOCKS[-1]),
            pad_to_multiple(segments.keys, _BLOCKS[-1], PADDING),
        )
    q = (widened(q) * q.shape[-1] ** -0.5).astype(q.dtype)
    q, k, v = (pad_to_multiple(x, _BLOCKS[-1]).swapaxes(0, 1) for x in (q, k, v))
    out = with_vmap_dimensions(_Splash(visibility.pattern, soft_cap), (q, k, v, segments), ())
    return out.swapaxes(0, 1)[:length]


@dataclasses.dataclass(frozen=True)
class _Splash:
    """Over a whole batch. Each device takes its own examples and heads."""

    pattern: Pattern
    soft_cap: float | None

    def __call__(self, inputs: Any, _: Any) -> Float[Array, "*batch heads time size"]:
        sizes, shape, kv_heads = ambient_sizes(), inputs[0].shape, inputs[1].shape[-3]
        rows, count, leading = batch_axes(sizes), math.prod(shape[:-3]), len(shape) - 3

        def merged(x: Array) -> Array:
            return pad_to_multiple(x.reshape(count, *x.shape[leading:]), count_of(rows, sizes))

        heads = "tensor" if "tensor" in sizes and kv_heads % sizes["tensor"] == 0 else None
        by_heads = PartitionSpec(rows or None, heads)
        in_specs = by_heads, by_heads, by_heads, PartitionSpec(rows or None)
        out = on_each_device(self._local, in_specs, by_heads)(*jax.tree.map(merged, inputs))
        return out[:count].reshape(shape)

    def _local(self, *inputs: Any) -> Float[Array, "batch heads time size"]:
        compiled, interpreted = (functools.partial(self._run, flag) for flag in (False, True))
        return when_compiled(*inputs, for_tpu=compiled, otherwise=interpreted)

    def _run(self, interpret: bool, q: Array, k: Array, v: Array, segments: Any) -> Array:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        _, heads, length, _ = q.shape
        block = next(size for size in _BLOCKS if length % size == 0)

        sizes: dict[str, Any] = dict.fromkeys(_BLOCK_NAMES, block)

        def attend(q: Array, k: Array, v: Array, segments: Segments | None) -> Array:
            kernel = splash.make_splash_mha_single_device(
                splash.MultiHeadMask([self._mask(splash, length)] * heads),
                block_sizes=splash.BlockSizes(**sizes),
                attn_logits_soft_cap=self.soft_cap,
                interpret=interpret,
            )
            ids = None if segments is None else splash.SegmentIds(*segments)
            return jax.vmap(kernel)(q, k, v, ids)

        product = 2.0 * q.size * length * self.pattern.share_of_blocks(length // block, block)
        return _counted(attend, product, q, k, v, segments)

    def _mask(self, splash: Any, length: int) -> Any:
        causal, window, shape = self.pattern.causal, self.pattern.window, (length, length)
        if window is not None:
            return splash.LocalMask(shape, (window - 1, 0 if causal else window - 1), offset=0)
        return splash.CausalMask(shape) if causal else splash.FullMask(shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _counted(attend: Any, product: float, q: Array, k: Array, v: Array, segments: Any) -> Array:
    """The kernel states no cost. It has two products forward, and seven in two calls backward."""
    with costing(2 * product):
        return attend(q, k, v, segments)


def _forward(attend: Any, product: float, q: Array, k: Array, v: Array, segments: Any) -> Any:
    with costing(2 * product):
        return jax.vjp(lambda *arrays: attend(*arrays, segments), q, k, v)


def _backward(_: Any, product: float, pull_back: Any, d_out: Array) -> Any:
    with costing(3.5 * product):
        return *pull_back(d_out), None


_counted.defvjp(_forward, _backward)
