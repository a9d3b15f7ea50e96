"""Losses that say how many items they average over, so that accumulation is exact."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from zoo._errors import UsageError
from zoo._loss import Loss
from zoo._parallel.batched import batched
from zoo._parallel.chunked import sum_in_chunks
from zoo._parallel.cpu import on_cpu
from zoo._parallel.inspection import is_ours
from zoo._sharding.batch import constrain_batch
from zoo._sharding.layout import arrays_in, count_of, with_arrays
from zoo._sharding.mesh import ambient_sizes
from zoo._sharding.split import BATCH_AXES

__all__ = ["classification", "language_modeling", "next_token"]

# How many logits a device holds at once. On a CPU, few enough to stay in its cache.
_MOST_LOGITS, _CPU_LOGITS = 2**27, 2**22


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


def _total(table: Any, hidden: Array, targets: Array, counted: Array) -> Float[Array, ""]:
    losses = _cross_entropy(table._padded_logits(hidden), targets, table.vocab_size)
    return jnp.where(counted, losses, 0).sum()


class _Shares:
    """A vocabulary's table, with a leading axis for the `ways` that the batch is split.

    Each device adds up its own gradient, over chunks of logits and over both uses of a tied
    table, and devices are summed once, at the end.
    """

    def __init__(self, table: Any, ways: int):
        self.table, self.ways, self.weights = table, ways, table._copies(ways)

    def _shared_out(self, x: Shaped[Array, "batch time *rest"]) -> Array:
        return constrain_batch(jnp.reshape(x, (self.ways, -1, *x.shape[2:])))

    def _each(self, function: Callable[..., Array], weights: Array, *rows: Array) -> Array:
        def one(weight: Array, *rows: Array) -> Array:
            return function(with_arrays(self.table, [weight]), *rows)

        return constrain_batch(jax.vmap(one)(*constrain_batch((weights, *rows))))

    def look_up(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time dim"]:
        rows = self._each(lambda table, ids: table(ids), self.weights, self._shared_out(tokens))
        return rows.reshape(*tokens.shape, -1)

    def total(self, hidden: Array, targets: Array, counted: Array) -> Float[Array, ""]:
        def of_chunk(weights: Array, hidden: Array, data: tuple[Array, Array]) -> Array:
            return self._each(_total, weights, hidden, *data).sum()

        _, columns, dim = self.weights.shape
        logits = (_CPU_LOGITS if on_cpu() else _MOST_LOGITS) * ambient_sizes().get("tensor", 1)
        # With fewer rows than `dim`, a chunk's gradient would be larger than its logits.
        most = max(dim, logits // columns)
        hidden, data = jax.tree.map(self._shared_out, (hidden, (targets, counted)))
        return sum_in_chunks(of_chunk, self.weights, hidden, data, most)


def _is_unchanged(model: Any) -> bool:
    """Whether the model goes from tokens to blocks, and from those to logits, as ours do."""
    return (
        is_ours(model, "__call__", "features", "features_and_loss")
        and is_ours(model.embedding)
        and is_ours(model._vocabulary, "__call__", "logits")
        and len(arrays_in(model._vocabulary)) == 1
    )


def language_modeling(model: Any, batch: Mapping[str, Array], key: PRNGKeyArray | None) -> Loss:
    """A `Trainer`'s loss for GPT2, Llama and Mixtral: `next_token`, plus any balancing loss.

    The batch has `tokens`, and may have `mask`, `positions` and `segment_ids`. If it has
    `targets`, those are predicted instead of the next tokens, except where they are negative.
    """
    if not isinstance(batch, Mapping) or "tokens" not in batch:
        raise UsageError('language_modeling needs batches like {"tokens": (batch, time) integers}.')
    tokens = batch["tokens"]
    options = {name: batch.get(name) for name in ("mask", "positions", "segment_ids")}
    targets, counted = _targets(tokens, options["mask"], options["segment_ids"])
    if "targets" in batch:
        targets, counted = batch["targets"], batch["targets"] >= 0
        counted &= True if options["mask"] is None else options["mask"].astype(bool)
    table, sizes = model._vocabulary, ambient_sizes()
    ways = count_of(BATCH_AXES, sizes)
    if not _is_unchanged(model):
        logits = batched(model)(tokens, key=key, **options)
        balance = batched(model.features_and_loss)(tokens, key=key, **options)[1]
        total = jnp.where(counted, _cross_entropy(logits, targets, logits.shape[-1]), 0).sum()
    elif len(tokens) % ways or "context" in sizes:  # rows could not be merged and stay split
        hidden, balance = batched(model.features_and_loss)(tokens, key=key, **options)
        total = _total(table, hidden, targets, counted)
    else:
        shares = _Shares(table, ways)
        rows = (
            shares.look_up(tokens) if table is model.embedding else batched(model.embedding)(tokens)
        )
        hidden, balance = batched(model._from_rows)(rows, tokens, key=key, **options)
        total = shares.total(hidden, targets, counted)
    loss = total / jnp.maximum(counted.sum(), 1)
    if not hasattr(model.config, "balancing_weight"):
        return Loss(loss, counted.sum())
    balance = _mean(jnp.broadcast_to(balance[:, None], counted.shape), counted)
    metrics: dict[str, Any] = {"cross_entropy": loss, "balance": balance}
    return Loss(loss + model.config.balancing_weight * balance, counted.sum(), metrics)
