"""What a step reports: the loss's own metrics, and beside them what the Trainer needs to know."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Array

from zoo._base import UsageError

T = TypeVar("T")
Metrics = dict[str, Array]

# Spelled so that they are none of the names that a loss gives its metrics.
GRADIENT_NORM, CONFUSION = "gradient norm", "confusion matrix"
MATCHES, UNCUT = "matched items", "zoo: whole batch"
COUNTS = (CONFUSION, MATCHES)  # which only evaluation reports
WEIGHT, LOADS, REFUSAL = "zoo: weight", "zoo: loads", "zoo: refused: "


class NonFiniteLossError(UsageError, FloatingPointError):
    pass


def for_the_user(metrics: Mapping[str, T]) -> dict[str, T]:
    return {name: x for name, x in metrics.items() if not name.startswith((WEIGHT, REFUSAL))}


def raise_refusal(metrics: Mapping[str, Any], batch: str) -> None:
    """If the loss refused the batch, which `batch` names. It waits for the metrics."""
    for name, share in metrics.items():
        if name.startswith(REFUSAL) and np.any(share):
            raise UsageError(f"{batch} was refused: {name.removeprefix(REFUSAL)}")


def check_step(metrics: Mapping[str, float], step: int) -> None:
    raise_refusal(metrics, f"The batch of step {step}, which changed no weight,")
    if not np.isfinite(metrics["loss"]):
        raise NonFiniteLossError(
            f"The loss is {metrics['loss']} at step {step}, which therefore changed no weight. "
            "Lower the learning rate, clip the gradients, or look in that batch for non-finite "
            "values and for labels or tokens out of range."
        )


def added(sums: Mapping[str, float], metrics: Mapping[str, float], steps: int) -> dict[str, float]:
    """The sums over `steps` steps and one more, each weighted as its loss says."""
    weight = metrics[WEIGHT]
    if sums and WEIGHT not in sums:  # before format 3, checkpoints weighed every step alike
        sums = {name: x * (weight or 1) for name, x in {**sums, WEIGHT: steps}.items()}
    terms = {name: weight * x for name, x in for_the_user(metrics).items() if name != GRADIENT_NORM}
    terms[WEIGHT] = weight
    return {name: sums.get(name, 0.0) + terms.get(name, 0.0) for name in {*sums, *terms}}


def means(sums: Mapping[str, float], steps: int) -> dict[str, float]:
    weight = sums.get(WEIGHT, steps) or 1
    return {name: total / weight for name, total in sorted(for_the_user(sums).items())}
