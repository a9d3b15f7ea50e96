"""From a classifier's logits to its labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float

from zoo._base import UsageError
from zoo.models import Extras, family_of


def problem_type_of(model: Any) -> str | None:
    return Extras.of(model.config).config.get("problem_type") if family_of(model) else None


def ranked(
    logits: Float[ArrayLike, " classes"], classes: Sequence[str] | None, independent: bool
) -> list[tuple[str, float]]:
    """Each label with its probability, the likeliest first."""
    import scipy.special

    logits = np.asarray(logits, np.float64)
    if len(logits) == 1:  # as in losses.classification
        logits, independent = np.pad(logits, (1, 0)), False
    if classes and len(classes) < len(logits):
        raise UsageError(
            f"The model tells {len(logits)} classes apart, but {len(classes)} are named. Correct "
            "the classes in its recipe or its run.json."
        )
    probabilities = scipy.special.expit(logits) if independent else scipy.special.softmax(logits)
    order = np.argsort(-logits, kind="stable")
    return [(classes[i] if classes else str(i), float(probabilities[i])) for i in order]
