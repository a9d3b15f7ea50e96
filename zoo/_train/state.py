"""What a step carries."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from zoo._base import UsageError
from zoo._train.optimizers import averaged_model


class TrainState(eqx.Module):
    """All that changes in training. `Trainer.init` makes the first.

    Args:
        model: the weights.
        opt_state: the optimizer's state.
        step: how many steps have been taken.
        key: a step's randomness is `fold_in(key, step)`.
        model_state: the model's `eqx.nn.State`, if it has one.
        held_in: the half precision of the model that `Trainer.init` was given, if it widened that.
            It stands for the `Trainer`'s `compute_dtype`, unless one is given.
        split_optimizer: whether `opt_state` is split over `data`, as its `Trainer` says.
    """

    model: Any
    opt_state: Any
    step: Int[Array, ""]
    key: PRNGKeyArray
    model_state: PyTree = None
    held_in: str | None = eqx.field(static=True, default=None)
    split_optimizer: bool = eqx.field(static=True, default=False)

    def evaluation_model(self) -> Any:
        """The model to evaluate and to ship, in inference mode.

        With the `Trainer`'s `ema`, a schedule-free optimizer or lookahead, its weights are an
        average. Otherwise they are those of `model`.
        """
        model = averaged_model(self.model, self.opt_state)
        try:
            return eqx.nn.inference_mode(model)
        except (ValueError, TypeError) as error:
            raise UsageError(
                "eqx.nn.inference_mode cannot switch this model: it sets every attribute named "
                "`inference`. Make each a field that is not static, and rename any such method."
            ) from error
