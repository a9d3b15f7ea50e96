"""Measuring how far rounding alone moves one device's gradients."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from zoo._sharding import mesh_from
from zoo._train import TrainState
from zoo.testing._compare import Comparison, TooDifferent, Trial

# The share of the tolerance beyond which a difference may be rounding, and what to say then.
OF_COMPUTE_DTYPE = (
    0.5,
    "But compute_dtype alone moves one device's gradients by over half of what is allowed, so this "
    "may be rounding. Check without compute_dtype.",
)
OF_FLOAT32 = (
    0.25,
    "But the weights' last bit alone moves one device's gradients by over a quarter of what is "
    'allowed, so this may be rounding. Check under jax.enable_x64 with compute_dtype="float64".',
)


def nudged(state: TrainState) -> TrainState:
    """With each float32 weight moved to the next number. Zeros stay, since they may be masks."""

    def nudge(x: Any) -> Any:
        is_float32 = eqx.is_array(x) and x.dtype == jnp.float32
        return jnp.nextafter(x, 2 * x) if is_float32 else x

    return dataclasses.replace(state, model=jax.tree.map(nudge, state.model))


def exceeds(share: float, comparison: Comparison, found: PyTree, expected: PyTree) -> bool:
    """Whether two trees differ by more than that share of what `comparison` allows."""
    stricter = Comparison(share * comparison.rtol, share * comparison.atol)
    try:
        stricter.check("", found, expected, Trial(mesh_from({}), "reference"))
    except TooDifferent:
        return True
    return False
