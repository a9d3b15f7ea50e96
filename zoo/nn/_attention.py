"""Self-attention, split by heads."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray

from zoo._base import UsageError, check_count
from zoo._kernels import Implementation, check_implementation, saving_only_products
from zoo.nn._heads import as_heads, head_size_for, into_heads, out_of_heads
from zoo.nn._linear import Linear
from zoo.nn._norm import RMSNorm
from zoo.nn._parts import call_part, is_tokenwise
from zoo.nn._rotary import Rotary
from zoo.nn._self_attention import AbstractSelfAttention


class Attention(AbstractSelfAttention):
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
        init_std: as in `Linear`.
        output_std: for the output projection, if not `init_std`.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    query_norm: Any
    key_norm: Any
    dropout: eqx.nn.Dropout | None
    rotary: Rotary | None = eqx.field(static=True)
    qk_norm_across_heads: bool = eqx.field(static=True)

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
        keys = jax.random.split(key, 4)
        options: dict[str, Any] = {"split_bias": split_bias, "init_std": init_std, "dtype": dtype}
        key_bias = use_bias if key_bias is None else key_bias
        self.query = into_heads(dim, num_heads, size, use_bias, **options, key=keys[0])
        self.key = into_heads(dim, kv_heads, size, key_bias, **options, key=keys[1])
        self.value = into_heads(dim, kv_heads, size, use_bias, **options, key=keys[2])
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

        self.query_norm, self.key_norm = norm(num_heads), norm(kv_heads)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, kv_heads, size
        self.causal, self.window, self.rotary = causal, window, rotary
        self.scale, self.soft_cap, self.implementation = scale, soft_cap, implementation
        self.qk_norm_across_heads = qk_norm_across_heads
        self.dropout = eqx.nn.Dropout(dropout) if dropout else None

    def _queries_keys_values(self, x: Array, positions: Array) -> tuple[Array, Array, Array]:
        layers = self.query, self.key, self.value

        def project(x: Array) -> list[Array]:
            return [call_part(layer, x) for layer in layers]

        q, k, v = saving_only_products(project)(x) if all(map(is_tokenwise, layers)) else project(x)
        q, k = self._normed_heads(q, self.query_norm), self._normed_heads(k, self.key_norm)
        if self.rotary is not None:
            q, k = self.rotary(q, positions), self.rotary(k, positions)
        return q, k, as_heads(v, self.head_size)

    def _normed_heads(self, x: Array, norm: Any) -> Array:
        if norm is None:
            return as_heads(x, self.head_size)
        if self.qk_norm_across_heads:
            return as_heads(call_part(norm, x), self.head_size)
        return call_part(norm, as_heads(x, self.head_size))
