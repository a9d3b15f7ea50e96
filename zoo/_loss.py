"""What a loss function returns."""

import equinox as eqx
from jaxtyping import ArrayLike, PyTree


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
