"""Giving a classifier other classes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from zoo._errors import UsageError
from zoo._sharding.annotations import annotate, splits_of
from zoo._sharding.layout import arrays_in
from zoo.nn._linear import Linear, mark_as_new


def with_classes(model: Any, labels: Sequence[str], *, key: PRNGKeyArray) -> Any:
    """A copy of a classifier with a new head of zeros, in training mode. All else is kept.

    `zoo.lora.trainable` counts the new layers among those to train.

    Args:
        model: one of the encoders or image models, or your own model with a `head` and with
            `num_classes` and `labels` in its config.
        labels: the names of the new classes.
        key: for any other layer that the head needs, such as BERT's pooler.
    """
    try:
        config = dataclasses.replace(model.config, num_classes=len(labels), labels=tuple(labels))
    except (AttributeError, TypeError) as error:
        raise UsageError(
            f"{type(model).__name__} takes no new head: that needs a config with num_classes and "
            "labels, as the encoders and image models have."
        ) from error
    if "extras" in vars(config):  # they describe the old task, such as its problem_type
        config = dataclasses.replace(config, extras=None)
    absent = [name for name, part in vars(model).items() if part is None]
    dtype = arrays_in(model)[0].dtype

    @eqx.filter_jit  # so that the other layers are never computed
    def new_parts(key: PRNGKeyArray) -> dict[str, Any]:
        fresh = type(model)(config, key=key)
        parts = {name: getattr(fresh, name) for name in absent}
        parts["head"] = jax.tree.map(jnp.zeros_like, fresh.head)
        return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, parts)

    parts = {
        name: mark_as_new(part) if type(part) is Linear else part
        for name, part in new_parts(key).items()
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
    copy = jax.tree.map(lambda leaf: leaf, eqx.nn.inference_mode(model, False))
    vars(copy).update(parts, config=config)  # eqx.tree_at cannot replace a static field
    return copy
