"""Self-attention, split by heads."""

import math
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo._errors import UsageError, check_count
from zoo._parallel.attention import attend
from zoo._parallel.blockwise import PADDING, Pattern
from zoo._parallel.saving import saving_inputs_of
from zoo._sharding.constraints import constrain, constrain_sequence
from zoo._sharding.mesh import ambient_sizes
from zoo._sharding.split import REPLICATED, Split
from zoo.nn._linear import Linear
from zoo.nn._norm import RMSNorm
from zoo.nn._rotary import Rotary, default_positions

BY_HEADS = Split("tensor", None)  # of (..., heads, size)


class KVCache(eqx.Module):
    """The keys and values of the first `length` tokens. Made by `Attention.init_cache`."""

    keys: Float[Array, "capacity kv_heads size"]
    values: Float[Array, "capacity kv_heads size"]
    length: Int[Array, ""]


class Attention(eqx.Module):
    """Multi-head, grouped (`num_kv_heads < num_heads`) or multi-query (1) self-attention.

    Projections are split in whole heads. Where `tensor` divides the query heads but not the key
    heads, keys and values are computed on every device and the rest is still split.

    Args:
        window: a query sees only keys fewer than this many tokens away.
        qk_norm_eps: if given, each head's queries and keys pass through an `RMSNorm`.
        output_bias, output_std: for the output projection, if not `use_bias` and `init_std`.
        implementation: for `jax.nn.dot_product_attention`; "cudnn" is its fused GPU kernel.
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
    implementation: Literal["xla", "cudnn"] | None = eqx.field(static=True)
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
        use_bias: bool = False,
        output_bias: bool | None = None,
        implementation: Literal["xla", "cudnn"] | None = None,
        init_std: float | None = None,
        output_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        check_count("num_heads", num_heads)
        check_count("window", 1 if window is None else window)
        kv_heads, size = num_kv_heads or num_heads, head_size or dim // num_heads
        if head_size is None and dim % num_heads:
            raise UsageError(f"{num_heads} heads do not divide the width {dim}. Give a head_size.")
        if num_heads % kv_heads:
            raise UsageError(f"num_kv_heads={kv_heads} must divide num_heads={num_heads}.")
        if rotary is not None and size % 2:
            raise UsageError(f"Rotary embeddings need an even head size, but it is {size}.")
        keys = jax.random.split(key, 4)
        options: dict[str, Any] = {"dtype": dtype, "split_bias": True, "init_std": init_std}
        self.query, self.key, self.value = (
            Linear(
                dim,
                heads * size,
                use_bias,
                split=Split("tensor", None, unit=size) if heads > 1 else REPLICATED,
                key=key,
                **options,
            )
            for heads, key in zip((num_heads, kv_heads, kv_heads), keys, strict=False)
        )
        row = Split(None, "tensor", unit=size) if num_heads > 1 else REPLICATED
        options["init_std"] = init_std if output_std is None else output_std
        output_bias = use_bias if output_bias is None else output_bias
        self.output = Linear(num_heads * size, dim, output_bias, split=row, key=keys[3], **options)
        self.query_norm, self.key_norm = (
            None if qk_norm_eps is None else RMSNorm(size, qk_norm_eps, dtype) for _ in range(2)
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, kv_heads, size
        self.causal, self.window, self.rotary = causal, window, rotary
        self.implementation = implementation

    def init_cache(self, capacity: int) -> KVCache:
        """Room for `capacity` tokens. Tokens past it give NaN."""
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
        """`mask` is False at padding, and a token sees only its own segment.

        With a `cache`, `x` continues the cached tokens, `mask` and `segment_ids` cover its whole
        capacity, and the result is `(output, new cache)`.
        """
        time, start = len(x), 0 if cache is None else cache.length
        total = time if cache is None else len(cache.keys)
        _check_shapes(x, total, mask, positions, segment_ids)
        x = constrain_sequence(x) if cache is None else x
        layers = self.query, self.key, self.value
        projected = saving_inputs_of(*layers)(lambda x: [layer(x) for layer in layers])(x)
        q, k, v = (constrain(y.reshape(time, -1, self.head_size), BY_HEADS) for y in projected)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.rotary is not None:
            if positions is None:
                positions = default_positions(total, mask, segment_ids)
                positions = jax.lax.dynamic_slice_in_dim(positions, start, time)
            q, k = self.rotary(q, positions), self.rotary(k, positions)
        if cache is not None:
            k, v = (
                constrain(jax.lax.dynamic_update_slice_in_dim(old, new, start, 0), BY_HEADS)
                for old, new in ((cache.keys, k), (cache.values, v))
            )
            cache = KVCache(k, v, cache.length + time)
            q = jnp.where(cache.length <= total, q, jnp.nan)
            if not self.causal:  # nothing else would hide the empty slots
                filled = jnp.arange(total) < cache.length
                mask = filled if mask is None else filled & mask.astype(bool)
        segments = None
        if mask is not None or segment_ids is not None:
            ids = jnp.zeros(total, jnp.int32) if segment_ids is None else segment_ids.astype("i4")
            of_keys = ids if mask is None else jnp.where(mask, ids, PADDING)
            segments = jax.lax.dynamic_slice_in_dim(ids, start, time), of_keys
        k, v = self._spread(k), self._spread(v)
        y = attend(
            q,
            k,
            v,
            Pattern(self.causal, self.window),
            segments,
            None if cache is None else start,
            self.implementation,
        )
        y = self.output(constrain(y, BY_HEADS).reshape(time, -1))
        return y if cache is None else (y, cache)

    def _spread(self, x: Float[Array, "keys kv_heads size"]) -> Float[Array, "keys more size"]:
        """Repeats key heads until each device has those of its own query heads."""
        devices = ambient_sizes().get("tensor", 1)
        copies = devices // math.gcd(devices, self.num_kv_heads)
        if copies == 1 or self.num_heads % devices:
            return x
        return constrain(jnp.repeat(x, copies, axis=1), BY_HEADS)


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
