"""The flags that the fine-tuning recipes share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import optax
from jaxtyping import PRNGKeyArray

from zoo import data, lora
from zoo._base import UsageError
from zoo.nn import check_bits


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuningConfig:
    """A base for a recipe's `Config`. Its fields are the flags of `zoo train chat --help`.

    To give one another default, declare your class with `kw_only=True`.

    Args:
        lora_rank: if not 0, only adapters of this rank are trained, and any new head.
        lora_alpha: their update is scaled by this over the rank.
        lora_targets: names or patterns of the layers to adapt.
        bits: 8 or 4 quantises the frozen weights beside adapters.
        learning_rate: the highest of the schedule.
        warmup_steps: in which it rises from 0.
        weight_decay: of matrices, as in AdamW.
        accumulation_steps: as in `Trainer`.
        remat: as in `zoo.nn.Stack`.
        split_optimizer: as in `Trainer`.
        bf16: whether products are in bfloat16.
        seed: of the new weights, the order of the data and dropout.
        read_special_tokens: as in `zoo.data.Tokenizer`.
    """

    lora_rank: int = 0
    """If not 0, train only adapters of this rank, and any new head."""
    lora_alpha: float | None = None
    """The adapters' update is scaled by this over the rank. [default: the rank]"""
    lora_targets: tuple[str, ...] = ()
    """Layers to adapt, such as attention or query,value. [default: every linear layer]"""
    bits: int | None = None
    """Hold the frozen weights in 8 or 4 bits. It needs --lora-rank."""
    learning_rate: float | None = None
    """[default: 0.00005, or 0.001 with LoRA]"""
    warmup_steps: int | None = None
    """[default: a twentieth of the steps; for a classifier, a tenth]"""
    weight_decay: float = 0.0
    """Of matrices, as in AdamW."""
    accumulation_steps: int = 1
    remat: bool | Literal["products", "offload"] = False
    """Compute each layer again in the backward pass, to save memory; or all but its products."""
    split_optimizer: bool = False
    """Split the optimizer's state over the axis data."""
    bf16: bool = False
    """Compute products in bfloat16, over float32 weights."""
    seed: int = 0
    read_special_tokens: bool = False
    """Read a special token that the data spells, such as <|im_end|> or [SEP], as that token."""

    def __post_init__(self) -> None:
        for name in ("lora_rank", "learning_rate", "warmup_steps", "weight_decay"):
            if (value := getattr(self, name)) is not None and not 0 <= value < float("inf"):
                raise UsageError(f"--{name.replace('_', '-')} must be 0 or more, but is {value}.")
        if not self.lora_rank and (self.lora_alpha is not None or self.lora_targets):
            raise UsageError("--lora-alpha and --lora-targets are for adapters. Add --lora-rank.")
        if self.bits is not None:
            check_bits(self.bits)
            if not self.lora_rank:
                raise UsageError(
                    "Quantised weights cannot be trained. With --bits, add --lora-rank."
                )

    def for_training(self, model: Any, key: PRNGKeyArray, tokens: Sequence[int] = ()) -> Any:
        """`model` in training mode, with any adapters. `key` and `tokens` go to `lora.apply`."""
        model = eqx.nn.inference_mode(model, False)
        if not self.lora_rank:
            return model
        patterns = [x if "*" in x else f"**.{x}.**" for x in self.lora_targets] or None
        options: dict[str, Any] = {"alpha": self.lora_alpha, "tokens": tokens, "key": key}
        return lora.apply(model, patterns, self.lora_rank, **options)

    def schedule(
        self, steps: int, *, rate: float | None = None, warmup: int = 20, end: float = 0.1
    ) -> optax.Schedule:
        """A warm-up, and then a cosine.

        Args:
            steps: of the run.
            rate: the highest, if neither the flag's nor the usual one.
            warmup: without the flag, the warm-up is one in so many of the steps.
            end: the last rate, as a share of the highest.
        """
        usual = 1e-3 if self.lora_rank else 5e-5
        rate = next(x for x in (self.learning_rate, rate, usual) if x is not None)
        rising = steps // warmup if self.warmup_steps is None else self.warmup_steps
        if rising >= steps:
            raise UsageError(f"--warmup-steps must be fewer than the run's {steps} steps.")
        return optax.warmup_cosine_decay_schedule(0, rate, rising, steps, end * rate)

    def optimizer(
        self, schedule: optax.Schedule, b2: float = 0.999
    ) -> optax.GradientTransformation:
        """Adam with this `schedule` and `b2`, any weight decay, and gradients clipped to norm 1."""
        adam = optax.adam(schedule, b2=b2)
        if self.weight_decay:
            adam = optax.adamw(schedule, b2=b2, weight_decay=self.weight_decay, mask=_matrices)
        return optax.chain(optax.clip_by_global_norm(1.0), adam)

    def recipe_options(self) -> dict[str, Any]:
        """What the other flags say, as keywords of `zoo.Recipe`."""
        return {
            "seed": self.seed,
            "accumulation_steps": self.accumulation_steps,
            "split_optimizer": self.split_optimizer,
            "compute_dtype": "bfloat16" if self.bf16 else None,
            "trainable": lora.trainable if self.lora_rank else None,
            **({"bits": self.bits} if self.bits else {}),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableConfig(TuningConfig):
    """A `TuningConfig` for a recipe that goes through the rows of a table.

    Args:
        eval_data: another table, to evaluate on.
        steps: of the run.
        epochs: in place of `steps`.
        eval_every: in steps.
    """

    eval_data: str | None = None
    """[default: a tenth of --data is held out]"""
    steps: int | None = None
    """[default: as many as --epochs make]"""
    epochs: int | None = None
    """[default: 3]"""
    eval_every: int | None = None
    """In steps. [default: each epoch]"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None and self.epochs is not None:
            raise UsageError("Give --steps or --epochs, not both.")
        if any(count is not None and count < 1 for count in (self.steps, self.epochs)):
            raise UsageError("--steps and --epochs must be at least 1.")

    def tables(
        self, name: str, columns: Sequence[str], by: Sequence[str] = (), **options: Any
    ) -> tuple[data.RowSource, data.RowSource]:
        """The rows of the table `name` to train on, and those to evaluate on.

        `columns` and `options` go to `zoo.data.rows`, and `by` to its `split`.
        """
        rows = data.rows(name, columns, **options)
        if self.eval_data is None:
            return rows.split(by=by)
        return rows, data.rows(self.eval_data, columns, **options)

    def run_options(
        self, train: Any, held_out: Any, batch_size: int, rate: float | None = None
    ) -> dict[str, Any]:
        """`recipe_options`, with the optimizer, the steps and the batches of these two sources.

        `train` and `held_out` are read in batches of `batch_size`, and `rate` goes to `schedule`.
        """
        batches = data.batches(train, batch_size, seed=self.seed, epochs=None)
        steps = self.steps or (self.epochs or 3) * batches.steps_per_epoch
        schedule = self.schedule(steps, rate=rate)
        return self.recipe_options() | {
            "optimizer": self.optimizer(schedule),
            "learning_rate": schedule,
            "batches": batches,
            "eval_batches": data.batches(held_out, batch_size, shuffle=False),
            "steps": steps,
            "eval_every": self.eval_every,
            "pretrained_options": {"remat": self.remat} if self.remat else {},
        }


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda x: x.ndim > 1, params)
