"""Telling whether the checkpoints in a directory come from this model and these batches."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from zoo._sharding.layout import arrays_in
from zoo._sharding.placement import to_host
from zoo.data._batches import Batches
from zoo.data._source import fingerprint_of


def sample_of_weights(model: PyTree) -> list[float]:
    """Each array's first value. A checksum would not do: other hardware rounds differently."""
    arrays = [x for x in arrays_in(model) if x.size and jnp.issubdtype(x.dtype, jnp.inexact)]
    return to_host(_first_values(arrays)).tolist()


@jax.jit
def _first_values(arrays: list[Array]) -> Array:
    return jnp.stack([x[(0,) * x.ndim].real.astype(jnp.float32) for x in arrays])


def same_weights(sample: list[float], other: list[float]) -> bool:
    return len(sample) == len(other) and np.allclose(sample, other, 1e-2, 1e-6, equal_nan=True)


def fingerprint_of_batches(batches: Iterable[Any] | None) -> int | None:
    """None where reading them might cost, or might not give the same again."""
    return fingerprint_of(batches.source if isinstance(batches, Batches) else batches)
