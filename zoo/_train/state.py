"""What a step carries."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Int, PRNGKeyArray, PyTree


class TrainState(eqx.Module):
    """All that changes in training. A step's randomness is `fold_in(key, step)`."""

    model: Any
    opt_state: Any
    step: Int[Array, ""]
    key: PRNGKeyArray
    model_state: PyTree = None
