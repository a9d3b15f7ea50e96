"""The transformer block."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from zoo._base import UsageError, inherits, takes
from zoo._sharding import ambient_sizes, constrain_to, statistic_field
from zoo.nn._caching import call_cached, check_tokenwise, new_cache
from zoo.nn._keys import split_key
from zoo.nn._parts import HasAuxiliaryLoss, call_part, call_with_loss, check_takes_sequences
from zoo.nn._residual import dropped_at_random


class _Cache(NamedTuple):
    attention: PyTree
    feed_forward: PyTree
    memory: PyTree  # the cross-attention's `cache_for`


class Block(eqx.Module):
    """Attention and a feed-forward layer, each with its norm and a residual connection.

    The parts are any modules from one `(time, dim)` array to another. Stock Equinox layers that
    take one vector, and a `Sequential` of them, are mapped over time.

    Args:
        attention: mixes the tokens. It gets the keyword arguments of the call, such as `mask`.
        feed_forward: works on each token.
        attention_norm: the norm that goes with `attention`, or None.
        feed_forward_norm: the norm that goes with `feed_forward`, or None.
        post_norm: whether each norm follows its residual sum, instead of preceding its part.
        dropout: the share of each part's output that is dropped in training.
        attention_output_dropout: that of the attention's output, if not `dropout`.
        sequence_parallel: whether `tensor` splits the norms and residuals along the sequence.
        after_attention: is applied to the attention's output before the residual sum: a second
            norm, for a sandwich, or a `LayerScale`.
        after_feed_forward: the same for the feed-forward layer's.
        cross_attention: comes between the two, and gets the call's `memory` and `memory_mask`.
        cross_attention_norm: the norm that goes with it.
        parallel: whether the feed-forward layer reads the block's input, as the attention does.
        drop_path: the probability that a part's whole output is dropped in training.
        layer_input: comes last. It also gets the block's row of the call's `layer_inputs`, as a
            `LayerInput` does.
        output_scale: if given, the block's output is multiplied by this number. It is stored with
            the weights, but not trained.
    """

    attention: Any
    feed_forward: Any
    attention_norm: Any
    feed_forward_norm: Any
    dropout: eqx.nn.Dropout
    post_norm: bool = eqx.field(static=True)
    sequence_parallel: bool = eqx.field(static=True)
    after_attention: Any = None
    after_feed_forward: Any = None
    cross_attention: Any = None
    cross_attention_norm: Any = None
    parallel: bool = eqx.field(static=True, default=False)
    drop_path: float = eqx.field(static=True, default=0.0)
    attention_output_dropout: float | None = eqx.field(static=True, default=None)
    layer_input: Any = None
    output_scale: Float[Array, " 1"] | None = statistic_field(default=None)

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
        after_attention: Any = None,
        after_feed_forward: Any = None,
        cross_attention: Any = None,
        cross_attention_norm: Any = None,
        parallel: bool = False,
        drop_path: float = 0.0,
        attention_output_dropout: float | None = None,
        layer_input: Any = None,
        output_scale: float | None = None,
    ):
        if inherits(attention, eqx.nn.MultiheadAttention, "__call__"):
            raise UsageError(
                "eqx.nn.MultiheadAttention takes three sequences, but a Block gives one. Use "
                "zoo.nn.Attention, or wrap it in a module that calls attention(x, x, x)."
            )
        self.attention, self.feed_forward = attention, feed_forward
        self.attention_norm, self.feed_forward_norm = attention_norm, feed_forward_norm
        self.dropout, self.post_norm = eqx.nn.Dropout(dropout), post_norm
        self.sequence_parallel, self.parallel, self.drop_path = (
            sequence_parallel,
            parallel,
            drop_path,
        )
        self.after_attention, self.after_feed_forward = after_attention, after_feed_forward
        self.cross_attention, self.cross_attention_norm = cross_attention, cross_attention_norm
        self.attention_output_dropout, self.layer_input = attention_output_dropout, layer_input
        self.output_scale = None if output_scale is None else jnp.full(1, output_scale, float)

    def init_cache(self, capacity: int, *, memory: Array | None = None) -> PyTree:
        """An empty cache for each of its parts that keeps one. The others must be `tokenwise`.

        Args:
            capacity: how many tokens it must have room for.
            memory: the cross-attention's. Its keys and values are then computed only once.
        """
        for part in self._per_token_parts:
            check_tokenwise(part)
        projected = None
        if memory is not None and hasattr(self.cross_attention, "cache_for"):
            projected = self.cross_attention.cache_for(memory)
        attention, feed_forward = (new_cache(part, capacity) for part in self._cached_parts)
        return _Cache(attention, feed_forward, projected)

    def __call__(
        self,
        x: Float[Array, "time dim"],
        *,
        cache: PyTree = None,
        key: PRNGKeyArray | None = None,
        **kwargs: Any,
    ) -> Any:
        """Applies the block to one sequence.

        Args:
            x: the tokens.
            cache: from `init_cache`; or from the attention's, if no other part keeps one.
            key: for dropout, and for parts that take one.
            kwargs: go to the attention, but for a cross-attention's two, and `layer_inputs`.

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
        self, x: Array, cache: PyTree, key: PRNGKeyArray | None, **kwargs: Any
    ) -> tuple[Array, PyTree, Array]:
        for part in (*self._around_parts, self.feed_forward):
            check_takes_sequences(part, x)
        keys, block_input, is_whole = split_key(key, 6), x, isinstance(cache, _Cache)
        memory, layer_inputs = {}, kwargs.pop("layer_inputs", None)
        if self.cross_attention is not None:
            memory = {name: kwargs.pop(name, None) for name in ("memory", "memory_mask")}
            if is_whole and cache.memory is not None:
                memory["memory"] = cache.memory

        y = self._input(self.attention_norm, x)
        if is_whole:
            y, kept = call_cached(self.attention, y, cache.attention, key=keys[0], **kwargs)
            cache = cache._replace(attention=kept)
        elif cache is not None:
            y, cache = call_part(self.attention, y, key=keys[0], cache=cache, **kwargs)
        else:
            y = call_part(self.attention, y, key=keys[0], **kwargs)
        rate = self.attention_output_dropout
        x = self._add(x, y, self.attention_norm, self.after_attention, keys[1], rate)

        if self.cross_attention is not None:
            y = self._input(self.cross_attention_norm, x)
            y = call_part(self.cross_attention, y, key=keys[4], **memory)
            x = self._add(x, y, self.cross_attention_norm, None, keys[5])

        y = self._input(self.feed_forward_norm, block_input if self.parallel else x)
        mask = kwargs.get("mask") if _counts_tokens(self.feed_forward) else None
        if mask is not None and len(mask) > len(x):
            mask = None  # a longer one is for the attention's cache
        if is_whole:
            y, kept = call_cached(self.feed_forward, y, cache.feed_forward, key=keys[2], mask=mask)
            cache, loss = cache._replace(feed_forward=kept), jnp.zeros(())
        else:
            y, loss = call_with_loss(self.feed_forward, y, key=keys[2], mask=mask)
        x = self._add(x, y, self.feed_forward_norm, self.after_feed_forward, keys[3])

        if self.layer_input is not None:
            if layer_inputs is None or len(layer_inputs) != 1:
                raise UsageError(
                    "A Block with a layer_input needs the keyword layer_inputs, of shape "
                    "(layers, time, size): one row for each block that the call goes through."
                )
            y = call_part(self.layer_input, self._input(None, x), inputs=layer_inputs[0])
            x = self._split_residual(x + y.astype(x.dtype))
        if self.output_scale is not None:
            x = (x * jax.lax.stop_gradient(self.output_scale)[None]).astype(x.dtype)
        return x, cache, loss

    def _lend(self, x: Array, cache: PyTree, options: Mapping[str, Any]) -> dict[str, Any]:
        """What its attention lends to the later parts of a `Series`."""
        if getattr(self.attention, "lends", None) is None:
            return {}
        own = cache.attention if isinstance(cache, _Cache) else cache
        return self.attention._lend(self._input(self.attention_norm, x), own, options)

    @property
    def _cached_parts(self) -> list[Any]:
        return [self.attention, self.feed_forward]

    @property
    def _around_parts(self) -> list[Any]:
        norms = [self.attention_norm, self.cross_attention_norm, self.feed_forward_norm]
        return [*norms, self.after_attention, self.after_feed_forward]

    @property
    def _per_token_parts(self) -> list[Any]:
        return [*self._around_parts, self.cross_attention, self.layer_input]

    def _input(self, norm: Any, x: Array) -> Array:
        """What a part reads of the residual stream."""
        x = self._split_residual(x)
        if norm is not None and not self.post_norm:
            x = self._split_residual(call_part(norm, x))
        return self._split_sequence(x, ("context",))

    def _add(
        self,
        x: Array,
        y: Array,
        norm: Any,
        after: Any,
        key: PRNGKeyArray | None,
        rate: float | None = None,
    ) -> Array:
        """The residual stream `x` with a part's output `y`. `rate` replaces that of dropout."""
        y = self._split_residual(y)
        if after is not None:
            y = call_part(after, y)
        if self.drop_path and not self.dropout.inference:
            key, path_key = split_key(key, 2)
            y = dropped_at_random(y, self.drop_path, path_key)
        dropout = self.dropout if rate is None else eqx.nn.Dropout(rate, self.dropout.inference)
        x = x + dropout(y, key=key).astype(x.dtype)
        if norm is not None and self.post_norm:
            x = call_part(norm, x)
        return self._split_residual(x)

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
