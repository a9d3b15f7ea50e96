"""What a loss function returns."""

import equinox as eqx
from jaxtyping import ArrayLike, PyTree


class Loss(eqx.Module):
    """A loss with more to say than one number.

    Args:
        value: the loss, as a mean over `weight` items.
        weight: by default the batch's examples; for text, its unmasked tokens. Accumulation and
            evaluation combine means by weight.
        metrics: further means over those items, by name.
        state: the updated `eqx.nn.State` of a model that has one.
        confusion: how many of the items of each class (rows) were taken for each class (columns).
            Evaluation adds these up, and reports `confusion` and `macro_f1`.
        refusals: maps messages to whether each holds for this batch. If one does, the step changes
            no weight, and the `Trainer` raises a `UsageError` with it.
        matches: three counts, such as of spans: those found rightly, all that were found, and all
            that should be. Evaluation adds these up, and reports `precision`, `recall` and `f1`.
        whole_batch: whether the loss compares examples with each other. Accumulation then leaves
            the batch whole, and `zoo.batched` runs the model on a part of it at a time.
    """

    value: ArrayLike
    weight: ArrayLike | None = None
    metrics: dict[str, ArrayLike] | None = None
    state: PyTree = None
    confusion: ArrayLike | None = None
    refusals: dict[str, ArrayLike] | None = None
    matches: ArrayLike | None = None
    whole_batch: bool = eqx.field(static=True, default=False)
