"""Giving a classifier other classes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from zoo._base import UsageError, plain_class, with_fields
from zoo._sharding import annotate, splits_of
from zoo.models._formats.extras import Extras
from zoo.nn import Linear, dequantize, mark_as_new

_PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")


def with_classes(
    model: Any,
    labels: Sequence[str],
    *,
    problem_type: str | None = None,
    keep_head: bool = False,
    bias: ArrayLike | None = None,
    classify: Literal["sequence", "tokens"] | None = None,
    key: PRNGKeyArray,
) -> Any:
    """A copy of a classifier with a new head, in training mode. All else is kept.

    `zoo.lora.trainable` counts the new layers among those to train.

    Args:
        model: one of the encoders or image models, or your own model with a `head` and with
            `num_classes` and `labels` in its config.
        labels: the names of the new classes.
        problem_type: how to read the logits, as transformers names it:
            "single_label_classification", "multi_label_classification" or "regression". It is
            kept for export. With it, a text encoder labels the whole sequence.
        keep_head: if the model has these very labels already, its head goes on from its weights.
        bias: of a new head; for regression, the targets' mean.
        classify: whether a text encoder labels the whole "sequence", or each of its "tokens"; by
            default as it did.
        key: for the head, which starts as in transformers, and for any other layer that it needs,
            such as BERT's pooler.
    """
    try:
        config = dataclasses.replace(model.config, num_classes=len(labels), labels=tuple(labels))
    except (AttributeError, TypeError) as error:
        raise UsageError(
            f"{type(model).__name__} takes no new head: that needs a config with num_classes and "
            "labels, as the encoders and image models have."
        ) from error
    if problem_type not in (None, *_PROBLEM_TYPES):
        raise UsageError(f"problem_type is {problem_type!r}. Choose from {_PROBLEM_TYPES}.")
    if "extras" in vars(config):  # they describe the old task
        task = Extras({} if problem_type is None else {"problem_type": problem_type}, None)
        config = dataclasses.replace(config, extras=task.as_field())
    if problem_type is not None and "classify" in vars(config):
        config = dataclasses.replace(config, classify="sequence")
    if classify is not None:
        config = dataclasses.replace(config, classify=classify)
    absent = [name for name, part in vars(model).items() if part is None]

    @eqx.filter_jit  # so that the other layers are never computed
    def new_parts(key: PRNGKeyArray) -> dict[str, Any]:
        fresh = type(model)(config, key=key)
        unused = [name for name, part in vars(fresh).items() if part is None]
        return {name: getattr(fresh, name) for name in {*absent, *unused, "head"}}

    parts = new_parts(key)
    if bias is not None:
        head = parts["head"]
        parts["head"] = eqx.tree_at(lambda h: h.bias, head, jnp.full_like(head.bias, bias))
    if keep_head and _same_classes(model.config, config):
        parts["head"] = dequantize(model.head)  # which is to be trained
    parts = {
        name: mark_as_new(part) if plain_class(part) is Linear else part
        for name, part in parts.items()
    }
    old_splits = splits_of(model.head)
    parts["head"] = annotate(
        parts["head"],
        {
            path: old_splits[path]
            for path, split in splits_of(parts["head"]).items()
            if old_splits.get(path, split) != split
        },
    )
    return with_fields(eqx.nn.inference_mode(model, False), **parts, config=config)


def _same_classes(old: Any, new: Any) -> bool:
    same_kind = vars(old).get("classify") == vars(new).get("classify")
    return same_kind and tuple(old.labels or ()) == new.labels
