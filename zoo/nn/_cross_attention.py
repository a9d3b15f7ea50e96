"""Attention from one sequence to another."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from zoo._base import UsageError, check_count
from zoo._kernels import PADDING, Pattern, Segments, Visibility
from zoo.nn._heads import (
    AbstractAttention,
    as_heads,
    head_size_for,
    into_heads,
    merged_heads,
    out_of_heads,
)
from zoo.nn._kv_cache import KVCache
from zoo.nn._linear import Linear
from zoo.nn._parts import call_part, is_tokenwise


class CrossAttention(AbstractAttention):
    """Each token attends to all of another sequence, the memory. It is split in whole heads.

    Args:
        dim: the size of the input's and the output's last dimension.
        num_heads: the number of heads.
        head_size: by default `dim // num_heads`.
        memory_dim: the size of the memory's last dimension; by default `dim`.
        scale: of the scores; by default `head_size ** -0.5`.
        dropout: of the attention probabilities.
        use_bias: whether the projections have biases.
        key_bias: for the keys' projection, if not `use_bias`.
        split_bias: as in `Attention`.
        init_std: as in `Linear`.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    dropout: eqx.nn.Dropout | None

    def __init__(
        self,
        dim: int,
        num_heads: int,
        head_size: int | None = None,
        *,
        memory_dim: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        use_bias: bool = False,
        key_bias: bool | None = None,
        split_bias: bool = False,
        init_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        check_count("num_heads", num_heads)
        keys, size = jax.random.split(key, 4), head_size_for(dim, num_heads, head_size)
        options: dict[str, Any] = {"split_bias": split_bias, "init_std": init_std, "dtype": dtype}
        source, key_bias = memory_dim or dim, use_bias if key_bias is None else key_bias
        self.query = into_heads(dim, num_heads, size, use_bias, **options, key=keys[0])
        self.key = into_heads(source, num_heads, size, key_bias, **options, key=keys[1])
        self.value = into_heads(source, num_heads, size, use_bias, **options, key=keys[2])
        self.output = out_of_heads(dim, num_heads, size, use_bias, **options, key=keys[3])
        self.dropout = eqx.nn.Dropout(dropout) if dropout else None
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_heads, size
        self.scale, self.soft_cap, self.implementation = scale, None, None

    @property
    def tokenwise(self) -> bool:
        return all(map(is_tokenwise, self._per_token_parts))

    def cache_for(self, memory: Float[Array, "keys memory_dim"]) -> KVCache:
        """The keys and values of `memory`, which can stand for it in any number of calls."""
        keys, values = (
            as_heads(call_part(x, memory), self.head_size) for x in (self.key, self.value)
        )
        return KVCache(keys, values, jnp.int32(len(memory)))

    def __call__(
        self,
        x: Float[Array, "time dim"],
        *,
        memory: Float[Array, "keys memory_dim"] | KVCache,
        memory_mask: Bool[Array, " keys"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time dim"]:
        """Attends from one sequence.

        Args:
            x: the tokens.
            memory: the other sequence, or its `cache_for`.
            memory_mask: False at its padding.
            key: for dropout.
        """
        if x.ndim != 2 or memory is None:
            raise UsageError(
                "CrossAttention takes one sequence of shape (time, dim), and a memory. "
                "Map over a batch with zoo.batched."
            )
        cache = memory if isinstance(memory, KVCache) else self.cache_for(memory)
        segments = None
        if memory_mask is not None:
            if memory_mask.shape != cache.keys.shape[:1]:
                raise UsageError(
                    f"The memory has {len(cache.keys)} tokens, but its mask has the shape "
                    f"{memory_mask.shape}."
                )
            segments = Segments(jnp.zeros(len(x), jnp.int32), jnp.where(memory_mask, 0, PADDING))
        q = as_heads(call_part(self.query, x), self.head_size)
        visibility = Visibility(Pattern(causal=False, window=None), segments)
        y = self._attend(q, cache.keys, cache.values, visibility, own_keys=False, key=key)
        return call_part(self.output, merged_heads(y))
