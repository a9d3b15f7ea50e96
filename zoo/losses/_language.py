"""Losses of text."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo._base import Loss, UsageError, needs, takes
from zoo._kernels import as_computed, cross_entropy, map_in_chunks
from zoo._parallel import batched
from zoo._sharding import BATCH_AXES, ambient_sizes, count_of
from zoo.losses._fields import pairs_in, shifted, texts_in
from zoo.losses._means import counted_by, mean_over, not_a_mask, out_of_range
from zoo.nn import (
    AbstractLanguageModel,
    TablePerShard,
    has_standard_shape,
    in_range_where_masked,
    is_tokenwise,
    table_of,
    token_losses,
)

_INPUTS = ("mask", "positions", "segment_ids")


def next_token(
    logits: Float[Array, "*batch time vocab"],
    tokens: Int[Array, "*batch time"],
    mask: Bool[Array, "*batch time"] | None = None,
    segment_ids: Int[Array, "*batch time"] | None = None,
) -> Loss:
    """Mean cross-entropy of each position's logits against the token after it.

    A pair counts if both tokens are unmasked and in one segment. Split logits are never gathered.

    Args:
        logits: the model's, for `tokens`.
        tokens: the sequences, not shifted.
        mask: False at padding.
        segment_ids: for packed sequences.
    """
    targets, counted = shifted(tokens, mask, segment_ids)
    loss = mean_over(cross_entropy(logits, targets, logits.shape[-1]), counted)
    refusals = out_of_range(targets, counted, logits.shape[-1], "token") | not_a_mask(mask)
    return Loss(loss, counted.sum(), refusals=refusals)


def language_modeling(model: Any, batch: Mapping[str, Array], key: PRNGKeyArray | None) -> Loss:
    """A `Trainer`'s whole loss for a language model: `next_token`, plus any balancing loss.

    Args:
        model: any callable from one sequence of tokens to its logits. Of an
            `AbstractLanguageModel`, only a chunk of the logits is held at a time.
        batch: has `tokens`, of shape `(batch, time)`, and may have `mask`, `positions` and
            `segment_ids`. If it has `targets`, those are predicted instead of the next tokens,
            except where they are negative. A `loss_mask` is True at the tokens to learn.
            transformers' spellings are understood, and so are its `labels`, which are not shifted.
            Another field is refused, unless it only tells examples apart, as an `id` does.
        key: for dropout.
    """
    model = as_computed(model)
    tokens, inputs, targets, counted, refusals = texts_in(batch, model)
    if (size := getattr(getattr(model, "config", None), "vocab_size", None)) is not None:
        is_read = counted_by(inputs.get("mask"), tokens.shape)
        both = jnp.stack([tokens, targets]), jnp.stack([is_read, counted])
        refusals |= out_of_range(*both, size, "token")
    by_token = has_standard_shape(model) and is_tokenwise(table_of(model))
    route = _from_features if by_token else _from_logits
    total, balance = route(model, tokens, inputs, targets, counted, key)
    loss = total.sum() / jnp.maximum(counted.sum(), 1)
    if (weight := _balancing_weight(model)) is None:
        return Loss(loss, counted.sum(), refusals=refusals)
    balance = mean_over(jnp.broadcast_to(balance[:, None], counted.shape), counted)
    metrics: dict[str, Any] = {"cross_entropy": loss, "balance": balance}
    return Loss(loss + weight * balance, counted.sum(), metrics, refusals=refusals)


def losses_of_tokens(
    model: Any, batch: Mapping[str, Array], key: PRNGKeyArray | None
) -> Float[Array, "batch time"]:
    """The terms of `language_modeling`, with 0 where nothing is predicted."""
    model = as_computed(model)
    tokens, inputs, targets, counted, _ = texts_in(batch, model)
    if not (has_standard_shape(model) and is_tokenwise(table_of(model))):
        return _from_logits(model, tokens, inputs, targets, counted, key)[0]
    hidden, _ = batched(model.features_and_loss)(tokens, key=key, **inputs)
    of_rows = jax.vmap(functools.partial(token_losses, model))
    return map_in_chunks(of_rows, hidden, targets, counted, model.config.vocab_size)


def sequence_to_sequence(model: Any, batch: Mapping[str, Array], key: PRNGKeyArray | None) -> Loss:
    """A `Trainer`'s whole loss for an encoder-decoder: the mean cross-entropy of its targets.

    Args:
        model: a T5, BART or Whisper, or your own with that call and a `config.start_id`.
        batch: has the encoder's `inputs` and may have their `mask`. Its `targets` are what follows
            the decoder's start token, with negative ones as padding at the end. transformers'
            spellings are understood.
        key: for dropout.
    """
    inputs, mask, earlier, targets, counted = pairs_in(batch, model.config)
    logits = batched(model)(inputs, earlier, mask=mask, key=key)
    size = logits.shape[-1]
    loss = mean_over(cross_entropy(logits, targets, size), counted)
    return Loss(loss, counted.sum(), refusals=out_of_range(targets, counted, size, "token"))


def _balancing_weight(model: Any) -> float | None:
    if not isinstance(model, AbstractLanguageModel):
        return None
    return getattr(model.config, "balancing_weight", None)


def _from_features(
    model: Any, tokens: Array, inputs: dict[str, Array], targets: Array, counted: Array, key: Any
) -> tuple[Array, Any]:
    """The sum of the counted losses, and each example's auxiliary loss."""
    sizes = ambient_sizes()
    shards = count_of(BATCH_AXES, sizes)
    if tokens.shape[0] % shards or "context" in sizes:  # rows could not be merged and stay split
        hidden, balance = batched(model.features_and_loss)(tokens, key=key, **inputs)
        return jax.vmap(functools.partial(token_losses, model))(
            hidden, targets, counted
        ).sum(), balance
    per_shard = TablePerShard(model, shards)
    if model.head is None:
        known = in_range_where_masked(tokens, inputs.get("mask"), model.config.vocab_size)
        hidden, balance = batched(model._from_rows)(
            per_shard.look_up(known), tokens, key=key, **inputs
        )
    else:
        hidden, balance = batched(model.features_and_loss)(tokens, key=key, **inputs)
    return per_shard.total_loss(hidden, targets, counted), balance


def _from_logits(
    model: Any, tokens: Array, inputs: dict[str, Array], targets: Array, counted: Array, key: Any
) -> tuple[Array, Any]:
    """As `_from_features`, through the model's own call, and with each token's loss apart."""
    order = None
    if "mask" in inputs and not takes(model, "mask"):
        # A causal model cannot see padding that comes last, so it is moved there.
        inputs, padding = dict(inputs), ~inputs["mask"].astype(bool)
        order = jnp.argsort(padding, axis=-1, stable=True)
        tokens = jnp.where(padding, 0, tokens)
        del inputs["mask"]
        tokens, inputs, targets, counted = jax.tree.map(
            lambda x: jnp.take_along_axis(x, order, -1), (tokens, inputs, targets, counted)
        )
    if ignored := [name for name in inputs if not takes(model, name)]:
        raise UsageError(
            f"The batch has {ignored[0]}, but {type(model).__name__} takes no such argument, so "
            "it would be ignored. Give the model that argument, or leave it out of the batch."
        )
    absent = {name: None for name in _INPUTS if needs(model, name)}
    logits, balance = batched(model)(tokens, key=key, **(absent | inputs)), None
    if _balancing_weight(model) is not None:
        balance = batched(model.features_and_loss)(tokens, key=key, **inputs)[1]
    losses = jnp.where(counted, cross_entropy(logits, targets, logits.shape[-1]), 0)
    return losses if order is None else jnp.take_along_axis(losses, order.argsort(-1), -1), balance
