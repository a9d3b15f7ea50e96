"""The transformer block."""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._errors import UsageError
from zoo._inspection import inherits, takes
from zoo._sharding.constraints import constrain_to
from zoo._sharding.mesh import ambient_sizes
from zoo.nn._attention import KVCache
from zoo.nn._keys import split_key
from zoo.nn._parts import HasAuxiliaryLoss, call_part, call_with_loss, check_takes_sequences


class Block(eqx.Module):
    """Attention and a feed-forward layer, each with its norm and a residual connection.

    The parts are any modules from one `(time, dim)` array to another. Stock Equinox layers that
    take one vector, and a `Sequential` of them, are mapped over time.

    Args:
        attention: mixes the tokens. It gets the keyword arguments of the call, such as `mask`.
        feed_forward: works on each token.
        attention_norm: the norm that goes with `attention`.
        feed_forward_norm: the norm that goes with `feed_forward`.
        post_norm: whether each norm follows its residual sum, instead of preceding its part.
        dropout: the share of each part's output that is dropped in training.
        sequence_parallel: whether `tensor` splits the norms and residuals along the sequence.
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
        if inherits(attention, eqx.nn.MultiheadAttention, "__call__"):
            raise UsageError(
                "eqx.nn.MultiheadAttention takes three sequences, but a Block gives one. Use "
                "zoo.nn.Attention, or wrap it in a module that calls attention(x, x, x)."
            )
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
        """Applies the block to one sequence.

        Args:
            x: the tokens.
            cache: the attention's, from its `init_cache`.
            key: for dropout, and for parts that take one.
            kwargs: go to the attention.

        Returns:
            The output; with a `cache`, that and the new cache.
        """
        x, cache, _ = self._run(x, cache, key, **kwargs)
        return x if cache is None else (x, cache)

    def with_loss(
        self, x: Float[Array, "time dim"], *, key: PRNGKeyArray | None = None, **kwargs: Any
    ) -> tuple[Float[Array, "time dim"], Float[Array, ""]]:
        """The output, and the feed-forward layer's auxiliary loss, or 0 if it has none.

        `x`, `key` and `kwargs` are as in a call.
        """
        x, _, loss = self._run(x, None, key, **kwargs)
        return x, loss

    def _run(
        self, x: Array, cache: KVCache | None, key: PRNGKeyArray | None, **kwargs: Any
    ) -> tuple[Array, KVCache | None, Array]:
        for part in (self.attention_norm, self.feed_forward, self.feed_forward_norm):
            check_takes_sequences(part, x)
        keys = split_key(key, 4)
        y = self._input(self.attention_norm, x)
        if cache is None:
            y = call_part(self.attention, y, key=keys[0], **kwargs)
        else:
            y, cache = call_part(self.attention, y, key=keys[0], cache=cache, **kwargs)
        x = self._add(self.attention_norm, x, y, keys[1])

        mask = kwargs.get("mask") if _counts_tokens(self.feed_forward) else None
        if cache is not None and mask is not None:
            mask = jax.lax.dynamic_slice_in_dim(mask, cache.length - len(x), len(x))
        y = self._input(self.feed_forward_norm, x)
        y, loss = call_with_loss(self.feed_forward, y, key=keys[2], mask=mask)
        return self._add(self.feed_forward_norm, x, y, keys[3]), cache, loss

    def _input(self, norm: Any, x: Array) -> Array:
        """What a part reads of the residual stream."""
        x = self._split_residual(x)
        if not self.post_norm:
            x = self._split_residual(call_part(norm, x))
        return self._split_sequence(x, ("context",))

    def _add(self, norm: Any, x: Array, y: Array, key: PRNGKeyArray | None) -> Array:
        """The residual stream with a part's output."""
        x = x + self.dropout(self._split_residual(y), key=key).astype(x.dtype)
        return self._split_residual(call_part(norm, x) if self.post_norm else x)

    @property
    def _residual_axes(self) -> tuple[str, ...]:
        return ("context", "tensor") if self.sequence_parallel else ("context",)

    def _split_residual(self, x: Array) -> Array:
        return self._split_sequence(x, self._residual_axes)

    def _split_sequence(self, x: Array, axes: tuple[str, ...]) -> Array:
        sizes = ambient_sizes()
        if len(x) == 1 or sizes.keys().isdisjoint(self._residual_axes):  # one token is not split
            return x
        return constrain_to(x, [tuple(axis for axis in axes if axis in sizes), ()])


def _counts_tokens(feed_forward: Any) -> bool:
    """Only a loss over the tokens needs to know which of them are padding."""
    return isinstance(feed_forward, HasAuxiliaryLoss) and takes(feed_forward.with_loss, "mask")
