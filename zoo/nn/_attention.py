"""Self-attention, split by heads."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo._errors import UsageError, check_count
from zoo._kernels.attention import (
    Implementation,
    attend,
    attend_densely,
    check_implementation,
    is_fused,
)
from zoo._kernels.recompute import saving_only_products
from zoo._kernels.visibility import PADDING, Pattern, Segments, Visibility
from zoo._parallel.ring import attend_in_ring
from zoo._sharding.constraints import constrain, constrain_sequence
from zoo._sharding.mesh import ambient_sizes
from zoo._sharding.split import REPLICATED, Split
from zoo.nn._linear import Linear
from zoo.nn._norm import RMSNorm
from zoo.nn._parts import call_part, is_tokenwise
from zoo.nn._positions import default_positions
from zoo.nn._rotary import Rotary

BY_HEADS = Split("tensor", None)  # of (..., heads, size)


class KVCache(eqx.Module):
    """What attention keeps of earlier tokens. `Attention.init_cache` makes an empty one.

    Args:
        keys: of shape `(capacity, kv_heads, size)`.
        values: of the same shape.
        length: how many of their rows are filled.
    """

    keys: Float[Array, "capacity kv_heads size"]
    values: Float[Array, "capacity kv_heads size"]
    length: Int[Array, ""]


class Attention(eqx.Module):
    """Multi-head, grouped or multi-query self-attention.

    Projections are split in whole heads. Where `tensor` divides the query heads but not the key
    heads, keys and values are computed on every device and the rest is still split.

    Args:
        dim: the size of the input's and the output's last dimension.
        num_heads: the number of query heads.
        num_kv_heads: the number of key and value heads; by default `num_heads`.
        head_size: by default `dim // num_heads`.
        causal: whether a query sees only itself and earlier keys.
        window: a query sees only keys fewer than this many tokens away.
        rotary: rotates queries and keys by their positions.
        qk_norm_eps: if given, each head's queries and keys pass through an `RMSNorm`.
        dropout: the share of attention probabilities that is dropped in training. With any, all
            scores are held at once, so memory grows with the square of the length.
        use_bias: whether the projections have biases.
        output_bias: for the output projection, if not `use_bias`.
        split_bias: splits the biases of queries, keys and values by heads too. Otherwise they
            are replicated.
        implementation: a fused kernel: "splash" for TPUs, which is interpreted on CPUs, or "cudnn"
            for NVIDIA GPUs. "xla" is `jax.nn.dot_product_attention` at any length.
        soft_cap: if given, scores become `soft_cap * tanh(scores / soft_cap)`.
        init_std: as in `Linear`.
        output_std: for the output projection, if not `init_std`.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    query_norm: RMSNorm | None
    key_norm: RMSNorm | None
    num_heads: int = eqx.field(static=True)
    num_kv_heads: int = eqx.field(static=True)
    head_size: int = eqx.field(static=True)
    causal: bool = eqx.field(static=True)
    window: int | None = eqx.field(static=True)
    rotary: Rotary | None = eqx.field(static=True)
    implementation: Implementation = eqx.field(static=True)
    dropout: eqx.nn.Dropout | None = None
    soft_cap: float | None = eqx.field(static=True, default=None)
    _mesh_axes = ("context",)

    def __init__(
        self,
        dim: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_size: int | None = None,
        *,
        causal: bool = False,
        window: int | None = None,
        rotary: Rotary | None = None,
        qk_norm_eps: float | None = None,
        dropout: float = 0.0,
        use_bias: bool = False,
        output_bias: bool | None = None,
        split_bias: bool = False,
        implementation: Implementation = None,
        soft_cap: float | None = None,
        init_std: float | None = None,
        output_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        check_count("num_heads", num_heads)
        check_count("window", 1 if window is None else window)
        check_implementation(implementation)
        kv_heads, size = num_kv_heads or num_heads, head_size or dim // num_heads
        if head_size is None and dim % num_heads:
            raise UsageError(f"{num_heads} heads do not divide the width {dim}. Give a head_size.")
        if num_heads % kv_heads:
            raise UsageError(f"num_kv_heads={kv_heads} must divide num_heads={num_heads}.")
        if rotary is not None and size % 2:
            raise UsageError(f"Rotary embeddings need an even head size, but it is {size}.")
        keys = jax.random.split(key, 4)

        def projection(heads: int, key: PRNGKeyArray) -> Linear:
            split = Split("tensor", None, unit=size) if heads > 1 else REPLICATED
            options: dict[str, Any] = {"split_bias": split_bias, "init_std": init_std}
            return Linear(dim, heads * size, use_bias, dtype, split=split, **options, key=key)

        self.query = projection(num_heads, keys[0])
        self.key, self.value = projection(kv_heads, keys[1]), projection(kv_heads, keys[2])
        self.output = Linear(
            num_heads * size,
            dim,
            use_bias if output_bias is None else output_bias,
            dtype,
            split=Split(None, "tensor", unit=size) if num_heads > 1 else REPLICATED,
            init_std=init_std if output_std is None else output_std,
            key=keys[3],
        )
        self.query_norm, self.key_norm = (
            None if qk_norm_eps is None else RMSNorm(size, qk_norm_eps, dtype) for _ in range(2)
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, kv_heads, size
        self.causal, self.window, self.rotary = causal, window, rotary
        self.implementation, self.soft_cap = implementation, soft_cap
        self.dropout = eqx.nn.Dropout(dropout) if dropout else None

    def init_cache(self, capacity: int) -> KVCache:
        """An empty cache.

        Args:
            capacity: how many tokens it has room for. Tokens past that give NaN.
        """
        shape = (capacity, self.num_kv_heads, self.head_size)
        dtype = jax.tree.leaves(self.key)[0].dtype
        keys, values = (constrain(jnp.zeros(shape, dtype), BY_HEADS) for _ in range(2))
        return KVCache(keys, values, jnp.zeros((), jnp.int32))

    def __call__(
        self,
        x: Float[Array, "time dim"],
        *,
        mask: Bool[Array, " keys"] | None = None,
        positions: Int[Array, " time"] | None = None,
        segment_ids: Int[Array, " keys"] | None = None,
        cache: KVCache | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """Attends over one sequence.

        Args:
            x: the tokens; with a `cache`, those that follow the cached ones.
            mask: False at padding, which nothing sees. With a `cache`, it covers its capacity.
            positions: for `rotary`. By default they count from the first unmasked token, and
                anew in each segment.
            segment_ids: a token sees only its own segment. As long as `mask`.
            cache: the keys and values of earlier tokens.
            key: for dropout.

        Returns:
            The output; with a `cache`, that and the new cache.
        """
        time, start = len(x), 0 if cache is None else cache.length
        total = time if cache is None else len(cache.keys)
        _check_shapes(x, total, mask, positions, segment_ids)
        q, k, v = self._project(constrain_sequence(x) if cache is None else x)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = call_part(self.query_norm, q), call_part(self.key_norm, k)
        if self.rotary is not None:
            if positions is None:
                positions = default_positions(total, mask, segment_ids)
                positions = jax.lax.dynamic_slice_in_dim(positions, start, time)
            q, k = self.rotary(q, positions), self.rotary(k, positions)
        if cache is not None:
            cache = _append(cache, k, v)
            q, k, v = jnp.where(cache.length <= total, q, jnp.nan), cache.keys, cache.values
            if not self.causal:  # nothing else would hide the empty slots
                filled = jnp.arange(total) < cache.length
                mask = filled if mask is None else filled & mask.astype(bool)
        segments = _segments(mask, segment_ids, start, time)
        visibility = Visibility(Pattern(self.causal, self.window), segments, start)
        y = self._attend(q, k, v, visibility, cache is not None, key)
        y = call_part(self.output, constrain(y, BY_HEADS).reshape(time, -1))
        return y if cache is None else (y, cache)

    def _attend(
        self, q: Array, k: Array, v: Array, visibility: Visibility, cached: bool, key: Any
    ) -> Float[Array, "time heads size"]:
        k, v = self._repeat_heads(k), self._repeat_heads(v)
        if self.dropout is not None and not self.dropout.inference:
            if is_fused(self.implementation):
                raise UsageError(
                    f'implementation="{self.implementation}" cannot drop attention probabilities. '
                    "Set that dropout, a config's attention_dropout, to 0."
                )
            dropout = functools.partial(self.dropout, key=key)
            return attend_densely(q, k, v, visibility, self.soft_cap, dropout=dropout)
        if not cached and (devices := ambient_sizes().get("context", 1)) > 1:
            return attend_in_ring(q, k, v, visibility, devices, self.soft_cap)
        # Splash has no form for a few queries at a changing place among the keys.
        implementation = None if cached and self.implementation == "splash" else self.implementation
        return attend(q, k, v, visibility, implementation, self.soft_cap)

    def _project(self, x: Float[Array, "time dim"]) -> list[Float[Array, "time heads size"]]:
        layers = self.query, self.key, self.value

        def project(x: Array) -> list[Array]:
            return [call_part(layer, x) for layer in layers]

        flat = saving_only_products(project)(x) if all(map(is_tokenwise, layers)) else project(x)
        return [constrain(y.reshape(len(x), -1, self.head_size), BY_HEADS) for y in flat]

    def _repeat_heads(self, x: Float[Array, "keys kv_heads size"]) -> Float[Array, "keys _ size"]:
        """Repeats key heads until each device has those of its own query heads."""
        devices = ambient_sizes().get("tensor", 1)
        copies = devices // math.gcd(devices, self.num_kv_heads)
        if copies == 1 or self.num_heads % devices:
            return x
        return constrain(jnp.repeat(x, copies, axis=1), BY_HEADS)


def _append(cache: KVCache, keys: Array, values: Array) -> KVCache:
    def write(old: Array, new: Array) -> Array:
        return constrain(jax.lax.dynamic_update_slice_in_dim(old, new, cache.length, 0), BY_HEADS)

    return KVCache(write(cache.keys, keys), write(cache.values, values), cache.length + len(keys))


def _segments(mask: Any, segment_ids: Any, start: Any, time: int) -> Segments | None:
    """Padding is a segment of keys that no query is in."""
    if mask is None and segment_ids is None:
        return None
    ids = jnp.zeros(len(mask), jnp.int32) if segment_ids is None else segment_ids.astype(jnp.int32)
    of_keys = ids if mask is None else jnp.where(mask, ids, PADDING)
    return Segments(jax.lax.dynamic_slice_in_dim(ids, start, time), of_keys)


def _check_shapes(x: Array, total: int, mask: Any, positions: Any, segment_ids: Any) -> None:
    if x.ndim != 2:
        raise UsageError(
            f"Attention takes one sequence of shape (time, dim), but got {x.shape}. "
            "Map over a batch with zoo.batched."
        )
    if len(x) > total:
        raise UsageError(f"{len(x)} tokens do not fit in a cache for {total}. Make a larger one.")
    for name, given, length in (
        ("mask", mask, total),
        ("segment_ids", segment_ids, total),
        ("positions", positions, len(x)),
    ):
        if given is not None and given.shape != (length,):
            raise UsageError(f"{name} must have shape ({length},), but has {given.shape}.")
