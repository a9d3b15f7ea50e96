"""The transformer block."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from zoo._parallel.inspection import takes
from zoo._sharding.constraints import constrain_to
from zoo._sharding.mesh import ambient_sizes
from zoo.nn._attention import KVCache
from zoo.nn._keys import split_key


class Block(eqx.Module):
    """Attention and a feed-forward layer, each with its norm and a residual connection.

    The parts are any modules from one `(time, dim)` array to another; stock Equinox layers that
    take one vector are mapped over time. Norms come before each part, or with `post_norm` after
    each sum. With `sequence_parallel`, `tensor` splits the norms and residuals along the sequence.
    """

    attention: Any
    feed_forward: Any
    attention_norm: Any
    feed_forward_norm: Any
    dropout: eqx.nn.Dropout
    post_norm: bool = eqx.field(static=True)
    sequence_parallel: bool = eqx.field(static=True)

    def __init__(
        self,
        attention: Any,
        feed_forward: Any,
        attention_norm: Any,
        feed_forward_norm: Any,
        *,
        post_norm: bool = False,
        dropout: float = 0.0,
        sequence_parallel: bool = False,
    ):
        self.attention, self.feed_forward = attention, feed_forward
        self.attention_norm, self.feed_forward_norm = attention_norm, feed_forward_norm
        self.dropout, self.post_norm = eqx.nn.Dropout(dropout), post_norm
        self.sequence_parallel = sequence_parallel

    def __call__(
        self,
        x: Float[Array, "time dim"],
        *,
        cache: KVCache | None = None,
        key: PRNGKeyArray | None = None,
        **kwargs: Any,
    ) -> Any:
        """Other arguments go to the attention. With a `cache`, returns `(output, new cache)`."""
        x, cache, _ = self._run(x, cache, key, **kwargs)
        return x if cache is None else (x, cache)

    def with_loss(
        self, x: Float[Array, "time dim"], *, key: PRNGKeyArray | None = None, **kwargs: Any
    ) -> tuple[Float[Array, "time dim"], Float[Array, ""]]:
        """The output, and the feed-forward layer's balancing loss, or 0 if it has none."""
        x, _, loss = self._run(x, None, key, **kwargs)
        return x, loss

    def _run(
        self, x: Array, cache: KVCache | None, key: PRNGKeyArray | None, **kwargs: Any
    ) -> tuple[Array, KVCache | None, Array]:
        keys = split_key(key, 4)
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        y = self._before(self.attention_norm, x)
        if cache is None:
            y = _apply(self.attention, y, keys[0], **kwargs)
        else:
            y, cache = _apply(self.attention, y, keys[0], cache=cache, **kwargs)
        x = self._after(self.attention_norm, x, y, keys[1])
        y, loss = self._before(self.feed_forward_norm, x), jnp.zeros(())
        if hasattr(self.feed_forward, "with_loss"):
            mask: Bool[Array, " time"] | None = kwargs.get("mask")
            if cache is not None and mask is not None:
                mask = jax.lax.dynamic_slice_in_dim(mask, cache.length - len(x), len(x))
            y, loss = self.feed_forward.with_loss(y, mask=mask)
        else:
            y = _apply(self.feed_forward, y, keys[2])
        return self._after(self.feed_forward_norm, x, y, keys[3]), cache, loss

    def _along_sequence(self, x: Array, residual: bool) -> Array:
        """The parts work on whole sequences, but for `context`. One new token cannot be split."""
        axes = ("context", "tensor") if self.sequence_parallel else ("context",)
        sizes = ambient_sizes()
        if len(x) == 1 or not any(axis in sizes for axis in axes):
            return x
        return constrain_to(x, [tuple(a for a in axes[: 1 + residual] if a in sizes), ()])

    def _before(self, norm: Any, x: Array) -> Array:
        x = self._along_sequence(x, residual=True)
        x = x if self.post_norm else self._along_sequence(_apply(norm, x, None), residual=True)
        return self._along_sequence(x, residual=False)

    def _after(self, norm: Any, x: Array, y: Array, key: PRNGKeyArray | None) -> Array:
        x = x + self.dropout(self._along_sequence(y, residual=True), key=key).astype(x.dtype)
        return self._along_sequence(_apply(norm, x, None) if self.post_norm else x, residual=True)


_TAKE_VECTORS = (eqx.nn.LayerNorm, eqx.nn.RMSNorm, eqx.nn.Linear, eqx.nn.MLP)


def _apply(part: Any, x: Array, key: PRNGKeyArray | None, **kwargs: Any) -> Any:
    if isinstance(part, _TAKE_VECTORS):
        return jax.vmap(part)(x)
    return part(x, **kwargs, **({"key": key} if key is not None and takes(part, "key") else {}))
