"""Combining the results of an evaluation's batches."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Array, Int

from zoo._base import UsageError
from zoo._train.metrics import CONFUSION, COUNTS, MATCHES, Metrics, for_the_user, raise_refusal


def combine(results: Iterable[tuple[Array, Metrics]]) -> dict[str, Any]:
    """From each batch's weight and means."""
    total = 0.0
    sums: dict[str, Any] = {}
    for number, (weight, means) in enumerate(results, 1):
        raise_refusal(means, f"Batch {number} of the evaluation")
        total += float(weight)
        for name in for_the_user(means):
            sums[name] = sums.get(name, 0) + float(weight) * np.asarray(means[name], np.float64)
    if not total:
        raise UsageError(
            "There is nothing to evaluate: no batches, or only batches of weight 0. "
            "An iterator can be used only once."
        )
    report: dict[str, Any] = {
        name: float(x / total) for name, x in sums.items() if name not in COUNTS
    }
    if CONFUSION in sums:
        counts = np.rint(sums[CONFUSION]).astype(int)
        report |= {"macro_f1": macro_f1(counts), "confusion": counts.tolist()}
    if MATCHES in sums:
        report |= precision_and_recall(*np.rint(sums[MATCHES]).tolist())
    return report


def precision_and_recall(both: float, found: float, right: float) -> dict[str, float]:
    f1 = 2 * both / max(found + right, 1)
    return {"precision": both / max(found, 1), "recall": both / max(right, 1), "f1": f1}


def macro_f1(confusion: Int[np.ndarray, "right chosen"]) -> float:
    """The mean F1 of the classes that occur or were chosen."""
    both = confusion.sum(0) + confusion.sum(1)
    return float(np.mean(2 * np.diag(confusion)[both > 0] / both[both > 0]))
