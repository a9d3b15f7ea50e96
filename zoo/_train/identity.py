"""Telling whether the checkpoints in a directory come from this model and these batches."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from zoo._checkpoint import (
    Manifest,
    checksum,
    has_first_values,
    named_arrays,
    random_signs,
    raw,
    started_as_zeros,
)
from zoo._sharding import arrays_in, to_host
from zoo.data import Batches, fingerprint_of


def _weights(model: PyTree) -> list[Array]:
    return [x for x in arrays_in(model) if x.size and jnp.issubdtype(x.dtype, jnp.inexact)]


def summary_of_weights(model: PyTree) -> list[list[float]]:
    """Each array's sum under random signs, and its norm.

    The sums of two arrays differ by about the norm of their difference. A checksum would not do:
    other hardware rounds an initial value differently.
    """
    return to_host(_summaries(_weights(model))).tolist()


@jax.jit
def _summaries(arrays: list[Array]) -> Float[Array, "arrays 2"]:
    def summary(x: Array) -> Float[Array, " 2"]:
        x = jnp.where(jnp.isfinite(x), x.real + x.imag, 0).astype(jnp.float32)
        return jnp.stack([(x * random_signs(x.shape)).sum(), jnp.sqrt((x * x).sum())])

    return jnp.stack([summary(x) for x in arrays])


def began_from(model: PyTree, summary: list[list[float]], progress: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's `progress` fits a start from this model, which has that `summary`."""
    weights, is_new = _weights(model), started_as_zeros(model)
    if (saved := progress.get("start")) is not None:
        if len(saved) != len(weights):
            return False
        (sums, norms), (own_sums, _) = np.array(saved).T, np.array(summary).T
        rounding = [2e-3 if x.dtype.itemsize < 4 else 2e-4 for x in weights]
        is_close = np.isclose(own_sums, sums, 0, norms * rounding + 1e-12, equal_nan=True)
        return bool((is_close | (is_new & (norms == 0))).all())
    return has_first_values(weights, progress, is_new)


def is_saved_in(manifest: Manifest, model: PyTree) -> bool:
    """Whether a checkpoint has these very weights. Those of format 1 may have been widened."""
    for path, x in named_arrays(model).items():
        if (entry := manifest.arrays.get(path)) is None:
            return False
        if checksum(raw(x).astype(entry["dtype"])) != entry["checksum"]:
            return False
    return True


def fingerprint_of_batches(batches: Iterable[Any] | None) -> int | None:
    """None where reading them might cost, or might not give the same again."""
    return fingerprint_of(batches.source if isinstance(batches, Batches) else batches)
