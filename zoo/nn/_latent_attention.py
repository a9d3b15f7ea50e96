"""DeepSeek's multi-head latent attention."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._base import check_count, inherits
from zoo._kernels import (
    Implementation,
    Visibility,
    check_implementation,
    pad_to_multiple,
    softmax_over,
)
from zoo._sharding import gathered
from zoo.nn._heads import as_heads, into_heads, out_of_heads
from zoo.nn._linear import Linear
from zoo.nn._norm import RMSNorm
from zoo.nn._parts import call_part
from zoo.nn._rotary import Rotary
from zoo.nn._self_attention import AbstractSelfAttention, Tokens


class LatentAttention(AbstractSelfAttention):
    """Causal self-attention whose keys and values come from one small vector for each token.

    The projections into those vectors are replicated, and the others split by heads. It is called
    as `Attention` is, and its cache holds only those vectors, and the rotated part of each key.

    Args:
        dim: the size of the input's and the output's last dimension.
        num_heads: the number of heads.
        kv_rank: the size of the vector that keys and values come from.
        query_rank: the same for queries; with None they come straight from the input.
        content_size: of the part of a head's query and key that is not rotated.
        rotary_size: of the part that is. All heads share that part of the key.
        value_size: of a head's value.
        rotary: rotates by the positions.
        interleaved: whether it turns neighbouring features together, and not the two halves.
        scale: of the scores; by default `(content_size + rotary_size) ** -0.5`.
        dropout: of the attention probabilities.
        use_bias: whether the projections from the input's vectors and to the output have biases.
        implementation: as in `Attention`.
        init_std: as in `Linear`.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    query_down: Linear | None
    query_norm: RMSNorm | None
    query: Linear
    key_value_down: Linear
    key_value_norm: RMSNorm
    key_value: Linear
    output: Linear
    dropout: eqx.nn.Dropout | None
    rotary: Rotary = eqx.field(static=True)
    interleaved: bool = eqx.field(static=True)
    kv_rank: int = eqx.field(static=True)
    content_size: int = eqx.field(static=True)
    rotary_size: int = eqx.field(static=True)
    value_size: int = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        kv_rank: int,
        query_rank: int | None = None,
        content_size: int,
        rotary_size: int,
        value_size: int,
        rotary: Rotary | None = None,
        interleaved: bool = False,
        scale: float | None = None,
        dropout: float = 0.0,
        use_bias: bool = False,
        implementation: Implementation = None,
        init_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        check_count("num_heads", num_heads)
        check_implementation(implementation)
        keys, size = jax.random.split(key, 5), content_size + rotary_size
        options: dict[str, Any] = {"init_std": init_std, "dtype": dtype}
        self.query_down, self.query_norm = None, None
        if query_rank is not None:
            self.query_down = Linear(dim, query_rank, use_bias, **options, key=keys[0])
            self.query_norm = RMSNorm(query_rank, dtype=dtype)
        self.query = into_heads(query_rank or dim, num_heads, size, False, **options, key=keys[1])
        self.key_value_down = Linear(dim, kv_rank + rotary_size, use_bias, **options, key=keys[2])
        self.key_value_norm = RMSNorm(kv_rank, dtype=dtype)
        both = content_size + value_size
        self.key_value = into_heads(kv_rank, num_heads, both, False, **options, key=keys[3])
        self.output = out_of_heads(dim, num_heads, value_size, use_bias, **options, key=keys[4])
        self.dropout = eqx.nn.Dropout(dropout) if dropout else None
        self.rotary, self.interleaved, self.kv_rank = rotary or Rotary(), interleaved, kv_rank
        self.content_size, self.rotary_size, self.value_size = content_size, rotary_size, value_size
        # The kernels take queries, keys and values of one size, so the shorter get zeros.
        self.num_heads, self.num_kv_heads, self.head_size = (
            num_heads,
            num_heads,
            max(size, value_size),
        )
        self.scale, self.soft_cap = size**-0.5 if scale is None else scale, None
        self.causal, self.window, self.implementation = True, None, implementation

    @property
    def _row_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return (1, self.rotary_size), (1, self.kv_rank)

    def _queries_keys_values(self, tokens: Tokens) -> tuple[Array, Array, Array]:
        """In place of keys and values: the part of a key that all heads share, and the latent."""
        x = tokens.x

        def rotated(part: Float[Array, "time heads rotary_size"]) -> Array:
            if self.interleaved:  # reordering queries and keys alike changes no score
                part = jnp.concatenate([part[..., 0::2], part[..., 1::2]], axis=-1)
            return self.rotary(part, tokens.positions, tokens.is_long)

        content, source = self.content_size, x
        if self.query_down is not None:
            source = call_part(self.query_norm, call_part(self.query_down, x))
        q = as_heads(call_part(self.query, source), content + self.rotary_size)
        q = jnp.concatenate([q[..., :content], rotated(q[..., content:])], axis=-1)

        down = call_part(self.key_value_down, x)
        latent, shared = down[:, : -self.rotary_size], down[:, None, -self.rotary_size :]
        return q, rotated(shared), call_part(self.key_value_norm, latent)[:, None]

    def _attend(  # type: ignore[override]
        self, q: Array, shared: Array, latent: Array, visibility: Visibility, **options: Any
    ) -> Float[Array, "time heads value_size"]:
        content, both = self.content_size, self.content_size + self.value_size
        is_plain = inherits(self.key_value, Linear, "__call__") and self.key_value.bias is None
        drops = self.dropout is not None and not self.dropout.inference
        is_cheaper = not options["own_keys"] and 2 * len(q) <= both
        if is_cheaper and is_plain and not drops and options["bias"] is None:
            return self._attend_to_latents(q, shared[:, 0], latent[:, 0], visibility)
        expanded = as_heads(call_part(self.key_value, latent[:, 0]), both)
        shared = jnp.broadcast_to(shared, (*expanded.shape[:2], self.rotary_size))
        k, v = jnp.concatenate([expanded[..., :content], shared], axis=-1), expanded[..., content:]
        q, k, v = (pad_to_multiple(a, self.head_size, axis=2) for a in (q, k, v))
        return super()._attend(q, k, v, visibility, **options)[..., : self.value_size]

    def _attend_to_latents(
        self,
        q: Float[Array, "time heads size"],
        shared: Float[Array, "keys rotary_size"],
        latent: Float[Array, "keys kv_rank"],
        visibility: Visibility,
    ) -> Float[Array, "time heads value_size"]:
        """For a few queries: they and their results go through `key_value`, and no key does."""
        content, wide = self.content_size, jnp.promote_types(q.dtype, jnp.float32)
        weight = gathered(self.key_value).weight.reshape(self.num_heads, -1, self.kv_rank)
        absorbed = jnp.einsum("qhc,hcr->qhr", q[..., :content], weight[:, :content])
        scores = jnp.einsum("qhr,kr->hqk", absorbed, latent, preferred_element_type=wide)
        scores += jnp.einsum("qhr,kr->hqk", q[..., content:], shared, preferred_element_type=wide)
        scores *= self.scale  # type: ignore[operator]
        weights = softmax_over(visibility.matrix(len(q), len(latent))[None], scores)
        mixed = jnp.einsum("hqk,kr->qhr", weights.astype(latent.dtype), latent)
        return jnp.einsum("qhr,hvr->qhv", mixed, weight[:, content:])
