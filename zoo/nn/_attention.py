"""Self-attention, split by heads."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._base import UsageError, check_count
from zoo._kernels import FUSED, Implementation, Pattern, check_implementation, saving_only_products
from zoo._sharding import param
from zoo.nn._heads import as_heads, head_size_for, into_heads, out_of_heads
from zoo.nn._linear import Linear
from zoo.nn._norm import RMSNorm
from zoo.nn._parts import call_optional, call_part, is_tokenwise
from zoo.nn._rotary import Rotary
from zoo.nn._self_attention import AbstractSelfAttention, Seen, Tokens


class Attention(AbstractSelfAttention):
    """Multi-head, grouped or multi-query self-attention.

    Projections are split in whole heads. Where `tensor` divides the query heads but not the key
    heads, keys and values are computed on every device and the rest is still split. A query that
    may see no key gives zeros.

    Args:
        dim: the size of the input's and the output's last dimension.
        num_heads: the number of query heads.
        num_kv_heads: the number of key and value heads; by default `num_heads`.
        head_size: by default `dim // num_heads`.
        causal: whether a query sees only itself and earlier keys.
        window: a query sees only keys fewer than this many tokens away.
        rotary: rotates queries and keys by their positions.
        qk_norm_eps: if given, each head's queries and keys pass through an `RMSNorm`.
        qk_norm: or from a size to another norm for them.
        qk_norm_across_heads: whether that norm takes all of a token's heads as one vector.
        scale: of the scores; by default `head_size ** -0.5`.
        dropout: the share of attention probabilities that is dropped in training. With any, all
            scores are held at once, so memory grows with the square of the length.
        use_bias: whether the projections have biases.
        key_bias: for the keys' projection, if not `use_bias`.
        output_bias: for the output projection, if not `use_bias`.
        split_bias: splits the biases of queries, keys and values by heads too. Otherwise they
            are replicated.
        implementation: by default an accelerator's fused kernel, where it works. "splash" insists
            on that for TPUs, which CPUs interpret, and "cudnn" on that for NVIDIA GPUs. "portable"
            takes neither, and "xla" is `jax.nn.dot_product_attention` at any length.
        soft_cap: if given, scores become `soft_cap * tanh(scores / soft_cap)`.
        gated: whether a sigmoid of each token multiplies the heads' output, as in Qwen3.5.
        sinks: whether each head has a learned score that takes its share of every softmax, and
            has no value, as in gpt-oss. No vendor's kernel has those.
        value_norm: from a size to a norm for each head's values.
        keys_as_values: whether the values are the keys, before any norm or rotation.
        query_growth: queries are multiplied by 1 plus this times
            `log(1 + position // rotary.original_length)`, as in Ministral 3.
        lends: a name, under which the later parts of a `Series` get its keys and values. Its
            `Block` must be a part of that series itself, and not in a `Stack`.
        borrows: such a name. The layer then has no keys, values or cache of its own.
        init_std: as in `Linear`.
        output_std: for the output projection, if not `init_std`.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    query: Linear
    key: Linear | None
    value: Linear | None
    output: Linear
    query_norm: Any
    key_norm: Any
    dropout: eqx.nn.Dropout | None
    rotary: Rotary | None = eqx.field(static=True)
    qk_norm_across_heads: bool = eqx.field(static=True)
    gate: Linear | None = None
    sinks: Float[Array, " heads"] | None = param(ndim=1, default=None)
    value_norm: Any = None
    query_growth: float = eqx.field(static=True, default=0.0)
    lends: str | None = eqx.field(static=True, default=None)
    borrows: str | None = eqx.field(static=True, default=None)
    _cached_parts = ()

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
        qk_norm: Callable[[int], Any] | None = None,
        qk_norm_across_heads: bool = False,
        scale: float | None = None,
        soft_cap: float | None = None,
        dropout: float = 0.0,
        use_bias: bool = False,
        key_bias: bool | None = None,
        output_bias: bool | None = None,
        split_bias: bool = False,
        implementation: Implementation = None,
        gated: bool = False,
        sinks: bool = False,
        value_norm: Callable[[int], Any] | None = None,
        keys_as_values: bool = False,
        query_growth: float = 0.0,
        lends: str | None = None,
        borrows: str | None = None,
        init_std: float | None = None,
        output_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        check_count("num_heads", num_heads)
        check_count("window", 1 if window is None else window)
        check_implementation(implementation)
        kv_heads, size = num_kv_heads or num_heads, head_size_for(dim, num_heads, head_size)
        if num_heads % kv_heads:
            raise UsageError(f"num_kv_heads={kv_heads} must divide num_heads={num_heads}.")
        if rotary is not None and size % 2:
            raise UsageError(f"Rotary embeddings need an even head size, but it is {size}.")
        if qk_norm_eps is not None and qk_norm is not None:
            raise UsageError("qk_norm_eps and qk_norm each name a norm. Give one of them.")
        if sinks and implementation in FUSED:
            raise UsageError(f'implementation="{implementation}" has no sinks. Leave it out.')
        if query_growth and rotary is None:
            raise UsageError("query_growth counts in a rotary's original_length. Give a rotary.")
        keys = jax.random.split(key, 4)
        options: dict[str, Any] = {"split_bias": split_bias, "init_std": init_std, "dtype": dtype}
        key_bias = use_bias if key_bias is None else key_bias
        self.query = into_heads(dim, num_heads, size, use_bias, **options, key=keys[0])
        self.key = self.value = None
        if borrows is None:
            self.key = into_heads(dim, kv_heads, size, key_bias, **options, key=keys[1])
        if borrows is None and not keys_as_values:
            self.value = into_heads(dim, kv_heads, size, use_bias, **options, key=keys[2])
        if gated:
            gate_key = jax.random.fold_in(keys[0], 2)
            self.gate = into_heads(dim, num_heads, size, use_bias, **options, key=gate_key)
        self.output = out_of_heads(
            dim,
            num_heads,
            size,
            use_bias if output_bias is None else output_bias,
            init_std=init_std if output_std is None else output_std,
            dtype=dtype,
            key=keys[3],
        )

        def norm(heads: int) -> Any:
            width = heads * size if qk_norm_across_heads else size
            if qk_norm_eps is not None:
                return RMSNorm(width, qk_norm_eps, dtype)
            return None if qk_norm is None else qk_norm(width)

        self.query_norm, self.key_norm = norm(num_heads), None if borrows else norm(kv_heads)
        self.value_norm = None if borrows or value_norm is None else value_norm(size)
        self.sinks = jnp.zeros(num_heads, dtype) if sinks else None
        self.query_growth, self.lends, self.borrows = query_growth, lends, borrows
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, kv_heads, size
        self.causal, self.window, self.rotary = causal, window, rotary
        self.scale, self.soft_cap, self.implementation = scale, soft_cap, implementation
        self.qk_norm_across_heads = qk_norm_across_heads
        self.dropout = eqx.nn.Dropout(dropout) if dropout else None

    def init_cache(self, capacity: int) -> Any:
        """An empty `KVCache` with room for `capacity` tokens. Tokens past that give NaN.

        A causal layer whose window is no longer keeps only the window, and then takes any number.
        """
        return super().init_cache(capacity) if self.borrows is None else ()

    def _lend(self, x: Array, cache: Any, options: Mapping[str, Any]) -> dict[str, Seen]:
        """What a call with these keywords attends to. The compiler computes it only once."""
        if self.lends is None:
            return {}
        mask, positions, segments = map(options.get, ("mask", "positions", "segment_ids"))
        read = self._read(x, mask, positions, segments, cache, None, options.get("lent"))
        return {self.lends: read[1]}

    def _read(
        self,
        x: Array,
        mask: Any,
        positions: Any,
        segment_ids: Any,
        cache: Any,
        bias: Array | None,
        lent: Mapping[str, Seen] | None,
    ) -> tuple[Array, Seen, Any, Array | None]:
        if self.borrows is None:
            return super()._read(x, mask, positions, segment_ids, cache, bias, lent)
        if (seen := (lent or {}).get(self.borrows)) is None:
            raise UsageError(
                f"This Attention borrows {self.borrows!r}, which no earlier part of its Series "
                f"lends. Put a Block there whose attention has lends={self.borrows!r}."
            )
        own = Pattern(self.causal, self.window), (self.num_kv_heads, self.head_size)
        if own != (seen.visibility.pattern, seen.keys.shape[1:]):
            raise UsageError(
                f"An Attention that borrows {self.borrows!r} must have its lender's causal, "
                "window, num_kv_heads and head_size."
            )
        tokens = Tokens(x, seen.positions, seen.is_long)
        return self._queries(call_part(self.query, x), tokens), seen, cache, bias

    def _queries_keys_values(self, tokens: Tokens) -> tuple[Array, Array, Array]:
        layers = [layer for layer in (self.query, self.key, self.value) if layer is not None]

        def project(x: Array) -> list[Array]:
            return [call_part(layer, x) for layer in layers]

        is_pure = all(map(is_tokenwise, layers))
        projected = (saving_only_products(project) if is_pure else project)(tokens.x)
        q, k, v = projected[0], projected[1], projected[-1]
        k = self._rotated(self._normed_heads(k, self.key_norm), tokens)
        v = call_optional(self.value_norm, as_heads(v, self.head_size))
        return self._queries(q, tokens), k, v

    def _queries(self, projected: Array, tokens: Tokens) -> Float[Array, "time heads size"]:
        q = self._rotated(self._normed_heads(projected, self.query_norm), tokens)
        if self.rotary is None or not self.query_growth:
            return q
        growth = 1 + self.query_growth * jnp.log1p(tokens.positions // self.rotary.original_length)
        return (q * growth[:, None, None]).astype(q.dtype)

    def _rotated(self, x: Array, tokens: Tokens) -> Array:
        if self.rotary is None:
            return x
        # A subclass of Rotary need not take the keyword.
        options = {} if tokens.is_long is None else {"is_long": tokens.is_long}
        return self.rotary(x, tokens.positions, **options)

    def _output(
        self, x: Array, q: Array, seen: Seen, bias: Array | None, key: PRNGKeyArray | None
    ) -> Array:
        y = self._mixed(q, seen, bias=bias, sinks=self.sinks, key=key)
        if self.gate is not None:
            y *= jax.nn.sigmoid(call_part(self.gate, x))
        return call_part(self.output, y)

    def _normed_heads(self, x: Array, norm: Any) -> Array:
        if norm is None:
            return as_heads(x, self.head_size)
        if self.qk_norm_across_heads:
            return as_heads(call_part(norm, x), self.head_size)
        return call_part(norm, as_heads(x, self.head_size))
