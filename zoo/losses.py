"""Losses that say how many items they average over, so that accumulation is exact."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo._errors import UsageError
from zoo._loss import Loss
from zoo._parallel.batched import batched

__all__ = ["classification", "language_modeling", "next_token"]


def _cross_entropy(
    logits: Float[Array, "*any columns"], labels: Int[Array, "*any"], classes: int
) -> Float[Array, "*any"]:
    """Only sums and maxima run over the classes, so logits split by vocabulary stay split.

    Columns from `classes` on are padding. A label out of range gives NaN.
    """
    if logits.shape[:-1] != labels.shape or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise UsageError(
            f"Logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]}, "
            f"but got {labels.dtype} of shape {labels.shape}."
        )
    logits, labels = logits.astype(jnp.promote_types(logits.dtype, "f4")), labels.astype(jnp.int32)
    column = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    if classes < logits.shape[-1]:
        logits = jnp.where(column < classes, logits, -jnp.inf)
    logits = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    picked = jnp.where(column == labels[..., None], logits, 0).sum(-1)
    loss = jnp.log(jnp.exp(logits).sum(-1)) - picked
    return jnp.where((labels >= 0) & (labels < classes), loss, jnp.nan)


def _mean(values: Float[Array, "*any"], counted: Bool[Array, "*any"]) -> Float[Array, ""]:
    return jnp.where(counted, values, 0).sum() / jnp.maximum(counted.sum(), 1)


def classification(
    logits: Float[Array, "*any classes"],
    labels: Int[Array, "*any"],
    mask: Bool[Array, "*any"] | None = None,
    *,
    state: Any = None,
) -> Loss:
    """Mean cross-entropy over the unmasked labels, with `accuracy`. `state` is passed on."""
    losses = _cross_entropy(logits, labels, logits.shape[-1])
    counted = jnp.ones(labels.shape, bool) if mask is None else mask.astype(bool)
    accuracy = _mean(logits.argmax(-1) == labels, counted)
    return Loss(_mean(losses, counted), counted.sum(), {"accuracy": accuracy}, state)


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
    """
    targets, counted = _targets(tokens, mask, segment_ids)
    return Loss(_mean(_cross_entropy(logits, targets, logits.shape[-1]), counted), counted.sum())


def language_modeling(model: Any, batch: Mapping[str, Array], key: PRNGKeyArray | None) -> Loss:
    """A `Trainer`'s loss for GPT2, Llama and Mixtral: `next_token`, plus any balancing loss.

    The batch has `tokens`, and may have `mask`, `positions` and `segment_ids`. If it has
    `targets`, those are predicted instead of the next tokens, except where they are negative.
    """
    if not isinstance(batch, Mapping) or "tokens" not in batch:
        raise UsageError('language_modeling needs batches like {"tokens": (batch, time) integers}.')
    options = {name: batch.get(name) for name in ("mask", "positions", "segment_ids")}
    hidden, balance = batched(model.features_and_loss)(batch["tokens"], key=key, **options)
    targets, counted = _targets(batch["tokens"], options["mask"], options["segment_ids"])
    if "targets" in batch:
        targets, counted = batch["targets"], batch["targets"] >= 0
        counted &= True if options["mask"] is None else options["mask"].astype(bool)
    table = model._vocabulary
    loss = _mean(_cross_entropy(table._padded_logits(hidden), targets, table.vocab_size), counted)
    if not hasattr(model.config, "balancing_weight"):
        return Loss(loss, counted.sum())
    balance = _mean(jnp.broadcast_to(balance[:, None], counted.shape), counted)
    metrics: dict[str, Any] = {"cross_entropy": loss, "balance": balance}
    return Loss(loss + model.config.balancing_weight * balance, counted.sum(), metrics)
