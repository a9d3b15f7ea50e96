"""What a loss returns, and what a step carries."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree


class Loss(eqx.Module):
    """A loss with more to say than one number.

    `value` and each of `metrics` is a mean over `weight` items: by default the batch's
    examples; for text, its unmasked tokens. Accumulation and evaluation combine them by weight.
    `state` is the updated `eqx.nn.State` of a model that has one.
    """

    value: ArrayLike
    weight: ArrayLike | None = None
    metrics: dict[str, ArrayLike] | None = None
    state: PyTree = None


class TrainState(eqx.Module):
    """All that changes in training. A step's randomness is `fold_in(key, step)`."""

    model: Any
    opt_state: Any
    step: Int[Array, ""]
    key: PRNGKeyArray
    model_state: PyTree = None
