"""A learned bias on attention scores, by distance."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from zoo._base import check_count
from zoo._kernels import take_rows, widened
from zoo._sharding import Split, constrain, gathered, param
from zoo.nn._weights import scaled_normal


class RelativeBias(eqx.Module):
    """T5's bias for each head and distance, to give to `Attention` as its `score_bias`.

    Half of the buckets hold one distance each, and the others ever more, up to `max_distance`.

    Args:
        num_heads: the attention's, which `tensor` splits.
        num_buckets: the number of biases for each head.
        max_distance: further tokens share the last bucket.
        causal: if not, later and earlier tokens each get half of the buckets.
        init_std: of the normal distribution that the biases are drawn from.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    weight: Float[Array, "buckets heads"] = param(Split(None, "tensor"))
    max_distance: int = eqx.field(static=True)
    causal: bool = eqx.field(static=True)

    def __init__(
        self,
        num_heads: int,
        num_buckets: int = 32,
        max_distance: int = 128,
        *,
        causal: bool = False,
        init_std: float = 0.02,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        check_count("num_buckets", num_buckets, 4)
        check_count("max_distance", max_distance, num_buckets // (2 if causal else 4) + 1)
        self.weight = jnp.asarray(scaled_normal(key, (num_buckets, num_heads), init_std), dtype)
        self.max_distance, self.causal = max_distance, causal

    def __call__(
        self, queries: Int[Array, " time"], keys: Int[Array, " keys"]
    ) -> Float[Array, "heads time keys"]:
        """The bias between the tokens at the places `queries` and those at `keys`."""
        count = len(self.weight) if self.causal else len(self.weight) // 2
        behind = queries[:, None] - keys[None, :]
        distance = jnp.maximum(behind, 0) if self.causal else abs(behind)
        bucket = jnp.take(_buckets(count, self.max_distance), distance, mode="clip")
        if not self.causal:
            bucket += count * (behind < 0)
        bias = take_rows(widened(gathered(self).weight), bucket, "clip").transpose(2, 0, 1)
        return constrain(bias, Split("tensor", None, None))


def _buckets(count: int, max_distance: int) -> Int[np.ndarray, " distances"]:
    """Of each distance. In float32, since checkpoints were trained with its rounding."""
    exact, distances = count // 2, np.arange(max_distance + 1)
    ratios = np.maximum(distances, exact).astype(np.float32) / exact
    way = np.log(ratios) / np.float32(np.log(max_distance / exact))
    spread = np.minimum(exact + (way * (count - exact)).astype(int), count - 1)
    return np.where(distances < exact, distances, spread)
