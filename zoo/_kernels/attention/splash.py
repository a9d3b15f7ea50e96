"""Attention by JAX's fused kernel for TPUs. Anywhere else it is interpreted, to be checked."""

import dataclasses
import functools
from typing import Any

import jax
from jaxtyping import Array, Float

from zoo._kernels.attention.by_heads import attend_by_heads, counted, padded_for
from zoo._kernels.attention.visibility import Pattern, Segments, Visibility
from zoo._kernels.broadcast import widened
from zoo._kernels.selector import when_compiled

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
    scaled = (widened(q) * q.shape[-1] ** -0.5).astype(q.dtype)
    inputs = padded_for(_BLOCKS[-1], scaled, k, v, visibility)
    return attend_by_heads(_Splash(visibility.pattern, soft_cap), *inputs)[: len(q)]


@dataclasses.dataclass(frozen=True)
class _Splash:
    pattern: Pattern
    soft_cap: float | None

    def __call__(self, q: Array, k: Array, v: Array, segments: Segments | None) -> Array:
        compiled, interpreted = (functools.partial(self._run, flag) for flag in (False, True))
        inputs = *(x.swapaxes(1, 2) for x in (q, k, v)), segments
        return when_compiled(*inputs, for_tpu=compiled, otherwise=interpreted).swapaxes(1, 2)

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
        return counted(attend, product, 3.5, q, k, v, segments)  # seven products in two calls

    def _mask(self, splash: Any, length: int) -> Any:
        causal, window, shape = self.pattern.causal, self.pattern.window, (length, length)
        if window is not None:
            return splash.LocalMask(shape, (window - 1, 0 if causal else window - 1), offset=0)
        return splash.CausalMask(shape) if causal else splash.FullMask(shape)
