"""Losses that say how many items they average over, so that accumulation is exact."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo._base import Loss, UsageError, needs, takes, warn
from zoo._kernels import cross_entropy
from zoo._parallel import batched
from zoo._sharding import BATCH_AXES, ambient_sizes, count_of
from zoo.nn import (
    AbstractLanguageModel,
    TablePerShard,
    has_standard_shape,
    in_range_where_masked,
    is_tokenwise,
    table_of,
    total_loss,
)

__all__ = [
    "classification",
    "language_modeling",
    "multi_label",
    "next_token",
    "regression",
    "sequence_to_sequence",
]

_INPUTS = ("mask", "positions", "segment_ids")
_TRANSFORMERS_NAMES = {"input_ids": "tokens", "attention_mask": "mask", "position_ids": "positions"}


def _mean(values: Float[Array, "*any"], counted: Bool[Array, "*any"]) -> Float[Array, ""]:
    return jnp.where(counted, values, 0).sum() / jnp.maximum(counted.sum(), 1)


def classification(
    logits: Float[Array, "*any classes"],
    labels: Int[Array, "*any"],
    mask: Bool[Array, "*any"] | None = None,
    *,
    state: Any = None,
    confusion: bool = False,
) -> Loss:
    """Mean cross-entropy over the unmasked labels, with the metric `accuracy`.

    Args:
        logits: one for each class. A single logit is that of class 1 against class 0.
        labels: the right classes. An unmasked one out of range gives NaN.
        mask: False at labels that do not count.
        state: the model's new state, which is passed on.
        confusion: whether evaluation also reports the confusion matrix and the macro F1.
    """
    if logits.shape[-1] == 1:
        logits = jnp.concatenate([jnp.zeros_like(logits), logits], axis=-1)
    losses = cross_entropy(logits, labels, logits.shape[-1])
    counted = jnp.ones(labels.shape, bool) if mask is None else mask.astype(bool)
    accuracy = _mean(logits.argmax(-1) == labels, counted)
    counts = None
    if confusion:
        right = jax.nn.one_hot(jnp.where(counted, labels, -1), logits.shape[-1])
        chosen = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1])
        counts = jnp.einsum("...r,...c->rc", right, chosen)
    return Loss(_mean(losses, counted), counted.sum(), {"accuracy": accuracy}, state, counts)


def multi_label(
    logits: Float[Array, "*any classes"],
    labels: Bool[Array, "*any classes"],
    mask: Bool[Array, "*any"] | None = None,
    *,
    state: Any = None,
) -> Loss:
    """Mean binary cross-entropy, for examples that have any number of labels.

    The metric `accuracy` is the share of examples whose labels are all right.

    Args:
        logits: one for each class.
        labels: for each class, whether the example has it, or a probability.
        mask: False at examples that do not count.
        state: the model's new state, which is passed on.
    """
    if logits.shape != labels.shape:
        raise UsageError(
            f"The logits have shape {logits.shape}, but the labels {labels.shape}. Give a 0 or a 1 "
            "for each class; for one class an example, use zoo.losses.classification."
        )
    counted = jnp.ones(labels.shape[:-1], bool) if mask is None else mask.astype(bool)
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    labels = jnp.where(counted[..., None], labels, 0).astype(logits.dtype)
    losses = optax.sigmoid_binary_cross_entropy(logits, labels).mean(-1)
    accuracy = _mean(((logits > 0) == (labels > 0.5)).all(-1), counted)
    return Loss(_mean(losses, counted), counted.sum(), {"accuracy": accuracy}, state)


def regression(
    predictions: Float[Array, "*any"],
    targets: Float[Array, "*any"],
    mask: Bool[Array, "*any"] | None = None,
    *,
    state: Any = None,
) -> Loss:
    """Mean squared error over the unmasked targets, with the metric `absolute_error`.

    Args:
        predictions: of the targets' shape, or with a last dimension of 1 after it.
        targets: the right values.
        mask: False at targets that do not count, which may be NaN. It may lack the last
            dimensions.
        state: the model's new state, which is passed on.
    """
    if predictions.shape not in (targets.shape, (*targets.shape, 1)):
        raise UsageError(
            f"The predictions have shape {predictions.shape}, but the targets {targets.shape}. "
            "Give one prediction for each target."
        )
    counted = jnp.ones(targets.shape, bool) if mask is None else mask.astype(bool)
    counted = jnp.expand_dims(counted, range(counted.ndim, targets.ndim))
    counted = jnp.broadcast_to(counted, targets.shape)
    wide = predictions.astype(jnp.promote_types(predictions.dtype, jnp.float32))
    errors = jnp.where(counted, wide.reshape(targets.shape) - targets, 0)
    metrics: dict[str, Any] = {"absolute_error": _mean(jnp.abs(errors), counted)}
    return Loss(_mean(jnp.square(errors), counted), counted.sum(), metrics, state)


def _targets(tokens: Array, mask: Any, segment_ids: Any) -> tuple[Array, Array]:
    """Each position's next token, and whether it counts. Rolled, so the length is unchanged."""
    time = tokens.shape[-1]
    counted = jnp.broadcast_to(jnp.arange(time) < time - 1, tokens.shape)
    if mask is not None:
        counted &= mask.astype(bool) & jnp.roll(mask.astype(bool), -1, -1)
    if segment_ids is not None:
        counted &= segment_ids == jnp.roll(segment_ids, -1, -1)
    return jnp.roll(tokens, -1, -1), counted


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
    targets, counted = _targets(tokens, mask, segment_ids)
    return Loss(_mean(cross_entropy(logits, targets, logits.shape[-1]), counted), counted.sum())


def language_modeling(model: Any, batch: Mapping[str, Array], key: PRNGKeyArray | None) -> Loss:
    """A `Trainer`'s whole loss for a language model: `next_token`, plus any balancing loss.

    Args:
        model: any callable from one sequence of tokens to its logits. Of an
            `AbstractLanguageModel`, only a chunk of the logits is held at a time.
        batch: has `tokens`, of shape `(batch, time)`, and may have `mask`, `positions` and
            `segment_ids`. If it has `targets`, those are predicted instead of the next tokens,
            except where they are negative. transformers' `input_ids`, `attention_mask` and
            `position_ids` are understood, and so are its `labels`, which are not shifted.
        key: for dropout.
    """
    batch = _with_our_names(batch)
    tokens, inputs = batch["tokens"], {name: batch[name] for name in _INPUTS if name in batch}
    if "targets" in batch:
        targets, counted = batch["targets"], batch["targets"] >= 0
        if "mask" in inputs:
            counted &= inputs["mask"].astype(bool)
    else:
        texts = batch.get("labels", tokens)
        targets, counted = _targets(texts, inputs.get("mask"), inputs.get("segment_ids"))
        if "labels" in batch:
            counted &= targets >= 0
    by_token = has_standard_shape(model) and is_tokenwise(table_of(model))
    route = _from_features if by_token else _from_logits
    total, balance = route(model, tokens, inputs, targets, counted, key)
    loss = total / jnp.maximum(counted.sum(), 1)
    if (weight := _balancing_weight(model)) is None:
        return Loss(loss, counted.sum())
    balance = _mean(jnp.broadcast_to(balance[:, None], counted.shape), counted)
    metrics: dict[str, Any] = {"cross_entropy": loss, "balance": balance}
    return Loss(loss + weight * balance, counted.sum(), metrics)


def sequence_to_sequence(model: Any, batch: Mapping[str, Array], key: PRNGKeyArray | None) -> Loss:
    """A `Trainer`'s whole loss for an encoder-decoder: the mean cross-entropy of its targets.

    Args:
        model: a T5, BART or Whisper, or your own with that call and a `config.start_id`.
        batch: has the encoder's `inputs` and may have their `mask`. Its `targets` are what follows
            the decoder's start token, with negative ones as padding at the end.
        key: for dropout.
    """
    if not isinstance(batch, Mapping) or batch.keys() - {"mask"} != {"inputs", "targets"}:
        raise UsageError(
            'sequence_to_sequence needs batches of "inputs" and "targets", with at most a "mask".'
        )
    targets, start = jnp.asarray(batch["targets"]), model.config.start_id
    earlier = jnp.roll(targets, 1, -1).at[:, 0].set(start)
    earlier = jnp.where(earlier < 0, start, earlier)
    logits = batched(model)(batch["inputs"], earlier, mask=batch.get("mask"), key=key)
    counted = targets >= 0
    return Loss(_mean(cross_entropy(logits, targets, logits.shape[-1]), counted), counted.sum())


def _with_our_names(batch: Any) -> dict[str, Array]:
    if not isinstance(batch, Mapping) or not {"tokens", "input_ids"} & batch.keys():
        raise UsageError('language_modeling needs batches like {"tokens": (batch, time) integers}.')
    batch = {name: field for name, field in batch.items() if field is not None}
    for theirs, ours in _TRANSFORMERS_NAMES.items():
        if theirs in batch and ours not in batch:
            batch[ours] = batch.pop(theirs)
    used = {"tokens", "targets", *_INPUTS}
    if (
        "targets" not in batch
        and "labels" in batch
        and batch["labels"].shape == batch["tokens"].shape
    ):
        used.add("labels")
    if unused := sorted(batch.keys() - used):
        warn(
            f"language_modeling does not use the batch's {', '.join(unused)}. To leave tokens out "
            "of the loss, give negative targets or labels; else remove these fields.",
            stacklevel=3,
        )
    return {name: field for name, field in batch.items() if name in used}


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
        return jax.vmap(functools.partial(total_loss, model))(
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
    """As `_from_features`, through the model's own call."""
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
    return jnp.where(counted, cross_entropy(logits, targets, logits.shape[-1]), 0).sum(), balance
