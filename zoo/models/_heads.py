"""Giving a classifier other classes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from zoo._errors import UsageError
from zoo._sharding.annotations import weights_in
from zoo._sharding.layout import with_arrays


def with_classes(model: Any, labels: Sequence[str], *, key: PRNGKeyArray) -> Any:
    """A ResNet, ViT or BERT with a new head of zeros for `labels`, in training mode."""
    if not hasattr(getattr(model, "config", None), "labels"):
        raise UsageError(f"Only ResNet, ViT and BERT take a new head, not {type(model).__name__}.")
    config = dataclasses.replace(model.config, num_classes=len(labels), labels=tuple(labels))
    old = {leaf.path: leaf.value for leaf in weights_in(model) if not leaf.path.startswith("head.")}

    def make(key: PRNGKeyArray) -> Any:
        return type(model)(config, key=key)

    def missing(key: PRNGKeyArray) -> dict[str, Any]:  # compiled, so the rest is never computed
        return {leaf.path: leaf.value for leaf in weights_in(make(key)) if leaf.path not in old}

    shapes = eqx.filter_eval_shape(make, key)
    for path in old.keys() - {leaf.path for leaf in weights_in(shapes)}:
        raise UsageError(f"{path} would be lost. Give the model its new head before any adapters.")
    dtype = next(iter(old.values())).dtype
    for path, x in eqx.filter_jit(missing)(key).items():
        old[path] = (jnp.zeros_like(x) if path.startswith("head.") else x).astype(dtype)
    return with_arrays(shapes, [old[leaf.path] for leaf in weights_in(shapes)])
