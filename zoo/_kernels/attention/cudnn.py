"""Attention by NVIDIA's fused kernel."""

import dataclasses

import jax
from jaxtyping import Array, Float

from zoo._kernels.attention.by_heads import attend_by_heads, counted, padded_for
from zoo._kernels.attention.stand_in import is_standing_in, stand_in
from zoo._kernels.attention.visibility import Pattern, Segments, Visibility

_BLOCK = 128  # tokens, by which it skips what is hidden


def attend_by_cudnn(
    q: Float[Array, "time heads size"],
    k: Float[Array, "time kv_heads size"],
    v: Float[Array, "time kv_heads size"],
    visibility: Visibility,
) -> Float[Array, "time heads size"]:
    """A query that sees no key gives anything, not zeros."""
    inputs = padded_for(2, q, k, v, visibility)  # with a mask, an odd length has no gradient
    return attend_by_heads(_CuDNN(visibility.pattern), *inputs)[: len(q)]


@dataclasses.dataclass(frozen=True)
class _CuDNN:
    """It knows causal windows. Anything else is a mask, which all heads share."""

    pattern: Pattern

    def __call__(self, q: Array, k: Array, v: Array, segments: Segments | None) -> Array:
        share = self.pattern.share_of_blocks(-(-q.shape[1] // _BLOCK), _BLOCK)
        product = 2.0 * q.size * q.shape[1] * (share if self.pattern.causal else 1)
        return counted(self._run, product, 5, q, k, v, segments)

    def _run(self, q: Array, k: Array, v: Array, segments: Segments | None) -> Array:
        causal, window, length = self.pattern.causal, self.pattern.window, q.shape[1]
        mask = None
        if segments is not None:
            mask = segments.queries[:, None, :, None] == segments.keys[:, None, None, :]
        if window is not None and not causal:
            near = Visibility(self.pattern).matrix(length, length)[None, None]
            mask = near if mask is None else mask & near
        if is_standing_in():
            return stand_in(q, k, v, mask)
        sides = (window - 1, 0) if causal and window is not None and window < length else None
        return jax.nn.dot_product_attention(
            q, k, v, mask=mask, is_causal=causal, local_window_size=sides, implementation="cudnn"
        )
