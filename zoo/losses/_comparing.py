"""Losses that compare two answers, two sets of vectors, or two models."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo._base import Loss, UsageError
from zoo._kernels import cross_entropy, widened
from zoo.losses._language import losses_of_tokens
from zoo.losses._means import counted_by, mean_over, not_a_mask

_OF_A_TEXT = ("tokens", "targets", "mask")


def preference_reference(
    model: Any, batch: Mapping[str, Array]
) -> dict[str, Float[Array, "batch 2"]]:
    """The field that `preference` needs of the model before training, for `Recipe.reference`.

    Args:
        model: a language model.
        batch: from `zoo.data.preferences`.
    """
    return {"reference": _log_probabilities(model, batch, None)}


def _log_probabilities(model: Any, batch: Mapping[str, Array], key: Any) -> Float[Array, "batch 2"]:
    if not {"tokens", "targets"} <= batch.keys() or batch["tokens"].shape[1:-1] != (2,):
        raise UsageError(
            'A batch of preferences has "tokens" and "targets" of shape (batch, 2, time), with the '
            "chosen answer first. zoo.data.preferences makes them."
        )
    texts = {x: batch[x].reshape(-1, batch[x].shape[-1]) for x in _OF_A_TEXT if x in batch}
    return -losses_of_tokens(model, texts, key).sum(-1).reshape(-1, 2)


def preference(
    model: Any, batch: Mapping[str, Array], key: PRNGKeyArray | None, *, beta: float = 0.1
) -> Loss:
    """A `Trainer`'s whole loss for direct preference optimisation (DPO).

    An answer's reward is `beta` times how much its log-probability has risen above the reference.
    The `margin` is the chosen one's lead, and `accuracy` the share of pairs in which it has one.

    Args:
        model: as in `language_modeling`.
        batch: from `zoo.data.preferences`, with the `reference` from `preference_reference`.
        key: for dropout, which is best left off: the reference had none.
        beta: the higher, the nearer the model stays to the reference.
    """
    if "reference" not in batch:
        raise UsageError(
            'The batch has no "reference". Add what zoo.losses.preference_reference gives for the '
            "untrained model, or give that function to the Recipe as its reference."
        )
    rewards = beta * (_log_probabilities(model, batch, key) - batch["reference"])
    margins = rewards[:, 0] - rewards[:, 1]
    metrics: dict[str, Any] = {"accuracy": (margins > 0).mean(), "margin": margins.mean()}
    return Loss(jax.nn.softplus(-margins).mean(), len(margins), metrics)


def contrastive(
    queries: Float[Array, "batch dim"],
    documents: Float[Array, "batch *each dim"],
    mask: Bool[Array, "batch *each"] | None = None,
    *,
    scale: float = 20.0,
    ids: tuple[Int[Array, " batch"], Int[Array, "batch *each"]] | None = None,
) -> Loss:
    """Cross-entropy of each query's choice among all the batch's documents, by their cosines.

    Its gradient is the same with any `accumulation_steps`. The metric `recall` is the share of
    queries whose own document is nearest.

    Args:
        queries: their vectors.
        documents: the right one for each query, in order, and then any wrong ones. Or several for
            each query, of which the first is right.
        mask: False at wrong documents that are only padding.
        scale: of the cosines.
        ids: a number for each query and one for each document, the same for copies. A document
            then counts once, and never against a query to which any row gives it.
    """
    count, dim = len(queries), queries.shape[-1]
    is_grouped = documents.ndim == 3 and len(documents) == count
    is_listed = documents.ndim == 2 and len(documents) >= count
    if queries.ndim != 2 or documents.shape[-1] != dim or not (is_grouped or is_listed):
        raise UsageError(
            f"The queries have shape {queries.shape}, and the documents {documents.shape}. Give a "
            "vector for each query, and one of the same size for its document."
        )
    is_real = counted_by(mask, documents.shape[:-1]).reshape(-1)
    own = jnp.arange(count) * (documents.shape[1] if is_grouped else 1)
    documents = jnp.where(is_real[:, None], documents.reshape(-1, dim), 1)
    # Rounded to bfloat16, cosines would be too coarse to rank by.
    cosines = jnp.matmul(_of_length_one(queries), _of_length_one(documents).T, precision="highest")
    competes = is_real[None] if ids is None else _competing(*ids, own, is_real)
    scores = jnp.where(competes, scale * cosines, -1e30)
    loss = cross_entropy(scores, own, len(documents)).mean()
    metrics: dict[str, Any] = {"recall": (scores.argmax(-1) == own).mean()}
    return Loss(loss, count, metrics, refusals=not_a_mask(mask), whole_batch=True)


def _competing(
    queries: Array, documents: Array, own: Int[Array, " batch"], is_real: Bool[Array, " documents"]
) -> Bool[Array, "batch documents"]:
    """Each query's own document, and the first copy of each that is not right for it."""
    documents, index = jnp.ravel(documents), jnp.arange(len(is_real))
    first_query = (queries[:, None] == queries[None]).argmax(1)
    first_document = ((documents[:, None] == documents[None]) & is_real[None]).argmax(1)
    is_right = jnp.zeros((len(own), len(index)), bool)
    is_right = is_right.at[first_query, first_document[own]].set(True)[first_query]
    is_first = is_real & (first_document == index)
    return (index[None] == own[:, None]) | (is_first[None] & ~is_right)


def _of_length_one(x: Float[Array, "rows dim"]) -> Float[Array, "rows dim"]:
    x = widened(x)
    return x * jax.lax.rsqrt(jnp.maximum((x * x).sum(-1, keepdims=True), 1e-24))


def distillation(
    logits: Float[Array, "*any classes"],
    teacher_logits: Float[Array, "*any classes"],
    mask: Bool[Array, "*any"] | None = None,
    *,
    temperature: float = 1.0,
) -> Loss:
    """Mean Kullback-Leibler divergence from the teacher's distribution, which gets no gradient.

    The metric `agreement` is the share of items for which both have the same likeliest class.

    Args:
        logits: the student's.
        teacher_logits: of the same shape.
        mask: False at items that do not count. It may lack the last dimensions.
        temperature: divides both. The loss is multiplied by its square, so that gradients keep
            their size.
    """
    if logits.shape != teacher_logits.shape or logits.shape[-1] == 1:
        raise UsageError(
            f"The logits have shape {logits.shape}, and the teacher's {teacher_logits.shape}. Give "
            "both the same two or more classes, or the same vocabulary."
        )
    if not temperature > 0:
        raise UsageError(f"temperature must be above 0, but is {temperature}.")
    counted = counted_by(mask, logits.shape[:-1])
    own, taught = (
        jax.nn.log_softmax(jnp.where(counted[..., None], widened(x), 0) / temperature)
        for x in (logits, jax.lax.stop_gradient(teacher_logits))
    )
    gaps = jnp.where(taught == -jnp.inf, 0, taught - own)
    loss = temperature**2 * mean_over((jnp.exp(taught) * gaps).sum(-1), counted)
    metrics: dict[str, Any] = {"agreement": mean_over(own.argmax(-1) == taught.argmax(-1), counted)}
    return Loss(loss, counted.sum(), metrics, refusals=not_a_mask(mask))
