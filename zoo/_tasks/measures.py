"""The figures that `zoo eval` reports."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from zoo import losses
from zoo._base import Loss, UsageError
from zoo._train import Report, macro_f1

Track = Callable[[Any], Iterable[Any]]  # shows the progress through something with a length


def of_tokens(total: float, count: int) -> Report:
    """From the sum of so many tokens' losses."""
    if not math.isfinite(total):
        raise UsageError("The loss is not finite. Is the tokenizer the model's own?")
    loss = total / count
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": count}


@eqx.filter_jit
def token_losses(model: Any, state: None, batch: dict[str, Array]) -> Float[Array, "batch time"]:
    return losses.losses_of_tokens(model, batch, None)


@eqx.filter_jit
def loss_of(model: Any, state: None, batch: dict[str, Array], loss_fn: Any) -> tuple[Any, ...]:
    """Its value, weight and metrics."""
    loss = loss_fn(model, batch, None)
    return loss.value, loss.weight, loss.metrics or {}


def of_labels(logits: np.ndarray, labels: np.ndarray, classes: Sequence[str] | None) -> Report:
    """Labels are classes, rows of booleans, or numbers. F1 is the mean of each class's."""
    more: Report = {}
    if labels.dtype == bool:
        loss = jax.jit(losses.multi_label)(logits, labels)
        chosen = logits > 0
        both = chosen.sum(0) + labels.sum(0)
        scores = 2 * (chosen & labels).sum(0)[both > 0] / both[both > 0]
        more["f1"] = float(scores.mean()) if len(scores) else 1.0
    elif labels.dtype.kind == "f":
        loss = jax.jit(losses.regression)(logits, labels)
    else:
        loss = jax.jit(losses.classification)(logits, labels)
        logits = np.pad(logits, [(0, 0), (1, 0)]) if logits.shape[1] == 1 else logits
        counts = np.zeros((logits.shape[1],) * 2, int)
        np.add.at(counts, (labels, logits.argmax(-1)), 1)
        used = np.flatnonzero(counts.sum(0) + counts.sum(1))
        names = [classes[i] if classes else str(i) for i in used.tolist()]
        more |= {
            "f1": macro_f1(counts),
            "classes": names,
            "confusion": counts[used][:, used].tolist(),
        }
    return {**_numbers(loss), **more, "examples": len(labels)}


def _numbers(loss: Loss) -> dict[str, float]:
    found = {"loss": loss.value, **(loss.metrics or {})}
    return {name: float(jnp.asarray(value)) for name, value in found.items()}


def words_in(text: str) -> list[str]:
    """In lower case, and without punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return "".join(" " if unicodedata.category(x)[0] in "PS" else x for x in text).split()


def edits_between(right: Sequence[str], found: Sequence[str]) -> int:
    """The fewest words to replace, add or drop."""
    costs = list(range(len(found) + 1))
    for i, word in enumerate(right, 1):
        above, costs = costs, [i]
        for j, other in enumerate(found, 1):
            costs.append(min(above[j] + 1, costs[-1] + 1, above[j - 1] + (word != other)))
    return costs[-1]
