"""Losses of classes and of numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from zoo._base import Loss, UsageError
from zoo._kernels import cross_entropy
from zoo.losses._means import counted_by, mean_over, not_a_mask, out_of_range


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
        labels: the right classes. A negative one, such as -100, does not count.
        mask: False at labels that do not count. It may lack the last dimensions.
        state: the model's new state, which is passed on.
        confusion: whether evaluation also reports the confusion matrix and the macro F1.
    """
    if logits.shape[-1] == 1:
        logits = jnp.concatenate([jnp.zeros_like(logits), logits], axis=-1)
    losses = cross_entropy(logits, labels, logits.shape[-1])
    counted = counted_by(mask, labels.shape) & (labels >= 0)
    refusals = out_of_range(labels, counted, logits.shape[-1], "label") | not_a_mask(mask)
    accuracy = mean_over(logits.argmax(-1) == labels, counted)
    counts = None
    if confusion:
        right = jax.nn.one_hot(jnp.where(counted, labels, -1), logits.shape[-1])
        chosen = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1])
        counts = jnp.einsum("...r,...c->rc", right, chosen)
    metrics: dict[str, Any] = {"accuracy": accuracy}
    return Loss(mean_over(losses, counted), counted.sum(), metrics, state, counts, refusals)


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
        labels: for each class, whether the example has it, or a probability. A negative one
            does not count.
        mask: False at examples that do not count.
        state: the model's new state, which is passed on.
    """
    if logits.shape != labels.shape:
        raise UsageError(
            f"The logits have shape {logits.shape}, but the labels {labels.shape}. Give a 0 or a 1 "
            "for each class; for one class an example, use zoo.losses.classification."
        )
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    labels = jnp.asarray(labels, logits.dtype)
    known = counted_by(mask, labels.shape[:-1])[..., None] & ~(labels < 0)
    counted, labels = known.any(-1), jnp.where(known, labels, 0)
    each = jnp.where(known, optax.sigmoid_binary_cross_entropy(logits, labels), 0)
    losses = each.sum(-1) / jnp.maximum(known.sum(-1), 1)
    is_right = (((logits > 0) == (labels > 0.5)) | ~known).all(-1)
    metrics: dict[str, Any] = {"accuracy": mean_over(is_right, counted)}
    refusals = {"it has a label above 1. Give a 0 or a 1 for each class.": (labels > 1).any()}
    return Loss(
        mean_over(losses, counted), counted.sum(), metrics, state, None, refusals | not_a_mask(mask)
    )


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
    counted = counted_by(mask, targets.shape)
    wide = predictions.astype(jnp.promote_types(predictions.dtype, jnp.float32))
    errors = jnp.where(counted, wide.reshape(targets.shape) - targets, 0)
    metrics: dict[str, Any] = {"absolute_error": mean_over(jnp.abs(errors), counted)}
    loss = mean_over(jnp.square(errors), counted)
    return Loss(loss, counted.sum(), metrics, state, refusals=not_a_mask(mask))
