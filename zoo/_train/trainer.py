"""The Trainer."""

import collections
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from zoo._base import UsageError, check_count, takes
from zoo._checkpoint import Shared, writing
from zoo._sharding import checked_batch, describe, place_batch, shard, sizes_of, warn_idle_axes
from zoo._train.evaluation import combine
from zoo._train.feed import HasEpochs, batches_from, check_iterable
from zoo._train.fit import Callback, Fit, Report
from zoo._train.layerwise import as_for_a_list
from zoo._train.metrics import REFUSAL, Metrics, for_the_user, raise_refusal
from zoo._train.optimizers import for_trainer, with_average
from zoo._train.program import Program, flatten
from zoo._train.state import TrainState
from zoo._train.step import Step

# JAX 0.10 deadlocks with too many steps in flight, and waiting for every step is up to 3x slower.
_IN_FLIGHT = 8


class Trainer:
    """Trains any Equinox model on a mesh.

    Args:
        loss_fn: `loss_fn(model, batch, key=key)`, returning a scalar mean or a `zoo.Loss`. It
            also gets `state=` if `init` was given a `model_state`, and `step=` if it has that
            argument with no default. Give it a teacher as `eqx.Partial(loss_fn, teacher=teacher)`:
            such arrays are split as annotated, and are neither trained nor saved.
        optimizer: any optax optimizer. It updates a `Stack` as it would the same layers in a list.
        mesh: from `zoo.make_mesh`.
        accumulation_steps: the number of microbatches that each batch is cut into.
        compute_dtype: bfloat16 or float16, to which the operands of matrix products and
            convolutions are rounded. With float16, the loss is scaled so that small gradients
            survive.
        trainable: an Equinox filter, or patterns of the paths of weights or layers, as in
            `zoo.annotate`. Other weights get no gradient and no optimizer state.
        donate: whether a step may reuse, and so delete, the arrays of the state it is given.
        gradient_norm: whether each step also gives the metric "gradient norm", before clipping.
        split_optimizer: whether the optimizer's state is split over `data`, while the weights stay
            whole. Checkpoints open either way.
        ema: evaluation and exports take a mean of the weights after each step, in which each
            counts this many times as much as the next.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        mesh: Mesh,
        accumulation_steps: int = 1,
        compute_dtype: Any = None,
        trainable: PyTree = eqx.is_inexact_array,
        donate: bool = True,
        *,
        gradient_norm: bool = False,
        split_optimizer: bool = False,
        ema: float | None = None,
    ):
        sizes_of(mesh)
        check_count("accumulation_steps", accumulation_steps)
        if not takes(loss_fn, "key"):
            raise UsageError("The loss must take a key by name: def loss_fn(model, batch, key).")
        if not hasattr(optimizer, "update"):
            raise UsageError(f"{optimizer} is not an optimizer. Make one, as in optax.adamw(1e-3).")
        if compute_dtype is not None and not jnp.issubdtype(compute_dtype, jnp.floating):
            raise UsageError(f"compute_dtype is {compute_dtype}; use a float such as jnp.bfloat16.")
        optimizer = as_for_a_list(for_trainer(optimizer))
        if ema is not None:
            if isinstance(ema, bool) or not 0 <= ema < 1:
                raise UsageError(f"ema is {ema}. Give a decay from 0 to below 1, such as 0.999.")
            optimizer = with_average(optimizer, ema)
        self._step = Step(
            loss_fn,
            optimizer,
            mesh,
            accumulation_steps,
            compute_dtype,
            trainable,
            gradient_norm,
            split_optimizer,
        )
        self._donate = donate
        self._shared: dict[str, Shared] = {}  # with a run's base model, and so not saved
        self._own_run = False  # whether a run's record has shown whose the checkpoints are
        self._programs: dict[Hashable, Program] = {}
        self._in_flight: collections.deque[Metrics] = collections.deque()

    @property
    def mesh(self) -> Mesh:
        return self._step.mesh

    def init(self, model: PyTree, *, key: PRNGKeyArray, model_state: PyTree = None) -> TrainState:
        """The state before the first step, on the mesh.

        Args:
            model: is copied, so that the caller's outlives donation. Of a weight in half
                precision that is to be trained, the copy is in float32.
            key: the source of every step's randomness.
            model_state: the model's `eqx.nn.State`, if it has one.
        """
        if model_state is not None and not takes(self._step.loss_fn, "state"):
            raise UsageError(
                "With a model_state, the loss must take it: def loss_fn(model, batch, key, state)."
            )
        if not self.mesh.local_devices:
            raise UsageError(
                f"The mesh {describe(self.mesh)} has none of the devices of host "
                f"{jax.process_index()}. Make one of all {jax.device_count()} devices."
            )
        warn_idle_axes(model, self.mesh)
        model, held_in = self._step.with_wide_weights(shard(model, self.mesh))
        zero: Any = np.int32(0)
        step, key, model_state = shard((zero, key, model_state), self.mesh)
        with jax.set_mesh(self.mesh):
            opt_state = eqx.filter_jit(self._step.init_optimizer)(model)
        state = TrainState(model, opt_state, step, key, model_state, held_in)
        program, arrays = self._prepare(state)
        return program.unflatten(arrays)

    def step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
        """One optimizer step. Returns without waiting for it.

        Args:
            state: from `init` or an earlier step. It is donated, so use the one that comes back.
            batch: a tree of arrays with a row for each example. It is never donated. Scalars are
                shared, and texts reach the loss as None. Accumulation cuts every field, whatever
                its length; for a batch of None it averages that many draws.

        Returns:
            The new state, and the `loss` and the other metrics by name. If the loss is not
            finite, no weight has changed.
        """
        self._throttle()
        batch = place_batch(checked_batch(batch), self.mesh)
        program, arrays = self._prepare(state)
        program.prepare_for(arrays, batch)
        with jax.set_mesh(self.mesh):
            arrays, metrics = program.one(arrays, batch)
        needed = {name: x for name, x in metrics.items() if name.startswith(REFUSAL)}
        self._in_flight.append(needed | {"loss": metrics["loss"]})
        return program.unflatten(arrays), for_the_user(metrics)

    def fit(
        self,
        state: TrainState,
        batches: Iterable[PyTree],
        steps: int | None = None,
        eval_batches: Iterable[PyTree] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        callbacks: Sequence[Callback] = (),
        *,
        eval_every: int | None = None,
        checkpoint_every: int | None = None,
        checkpoint_seconds: float | None = 300,
        progress: Callable[[int, float], None] | None = None,
        on_step: Callable[[int, dict[str, float]], None] | None = None,
        score: Callable[[Report], float] | None = None,
    ) -> TrainState:
        """Steps through batches as a loop of `step` would, but faster. Returns the last state.

        Args:
            state: where to start. It is donated.
            batches: any iterable of batches.
            steps: how many of them to take; by default all.
            eval_batches: are evaluated on, every `eval_every` steps and at the end.
            checkpoint_dir: where to save: after each evaluation, every `checkpoint_every` steps, by
                the clock, and before exiting on SIGTERM, SIGHUP or Ctrl-C. Making the same call
                again goes on from the newest checkpoint there, and ends as if never interrupted.
                One that holds a run of another model is refused.
            callbacks: each is called as `callback(state, report)` after each evaluation. The report
                holds `step`, `train_loss`, `eval_loss` and so on. Returning True ends training.
            eval_every: in steps; by default each epoch of `zoo.data.batches`.
            checkpoint_every: in steps.
            checkpoint_seconds: how long training may go on without a save; None for no limit. Such
                a checkpoint lasts only until the next one.
            progress: is called as `progress(step, loss)` as results arrive.
            on_step: is called as `on_step(step, metrics)` for every step, a little after it.
            score: rates a report, as `lambda report: -report["eval_loss"]` does. The checkpoint
                with the highest score is kept beside the newest three.

        A non-finite loss changes no weight, and raises `FloatingPointError`. Since `state` is
        donated, any exception carries the newest state as its attribute `state`.
        """
        check_iterable(batches, "batches")
        if steps is not None:
            check_count("steps", steps, 0)
        if eval_every is None:
            eval_every = batches.steps_per_epoch if isinstance(batches, HasEpochs) else None
        else:
            check_count("eval_every", eval_every)
        if checkpoint_every is not None:
            check_count("checkpoint_every", checkpoint_every)
        if checkpoint_seconds is not None and not checkpoint_seconds >= 0:
            raise UsageError(
                f"checkpoint_seconds is {checkpoint_seconds}. Give 0 or more, or None."
            )
        evaluate = None
        if eval_batches is not None:
            check_iterable(eval_batches, "eval_batches")
            # An iterator would be empty from the second evaluation on.
            again = list(eval_batches) if isinstance(eval_batches, Iterator) else eval_batches
            evaluate = lambda state: self.evaluate(state, again)  # noqa: E731
        program, arrays = self._prepare(state)
        fit = Fit(
            program,
            arrays,
            batches,
            evaluate,
            eval_every,
            checkpoint_every,
            checkpoint_seconds,
            callbacks,
            progress,
            on_step,
            score,
        )
        try:
            if checkpoint_dir is None:
                fit.run(steps)
            else:
                with fit.stop.listening(), writing(checkpoint_dir, shared=self._shared) as writer:
                    fit.resume(writer, eval_batches, self._own_run)
                    fit.run(steps)
                fit.stop.raise_lost_output()
        except BaseException as error:
            error.state = fit.state  # type: ignore[attr-defined]
            raise
        return fit.state

    def evaluate(self, state: TrainState, batches: Iterable[PyTree]) -> dict[str, Any]:
        """The loss and metrics in inference mode, as exact means.

        With a `Loss.confusion`, also `macro_f1`, and `confusion` as lists of counts. Without a
        `Loss.weight`, a batch weighs as much as its longest field. Each gets a key of its own, the
        same in every evaluation, so `[None]` is enough for a loss that draws its own points.

        Args:
            state: is left as it is. Its `evaluation_model()` is evaluated.
            batches: any iterable of batches.
        """
        check_iterable(batches, "batches")
        program, arrays = self._prepare(state)

        def results() -> Iterator[Any]:
            running: collections.deque[Any] = collections.deque()
            for index, batch in enumerate(batches_from(batches, 0, self.mesh)):
                batch = place_batch(checked_batch(batch), self.mesh)
                program.prepare_for(arrays, batch)
                with jax.set_mesh(self.mesh):
                    running.append(program.evaluate(arrays, batch, np.uint32(index)))
                if len(running) > _IN_FLIGHT:
                    yield running.popleft()
            yield from running

        return combine(results())

    def _program(self, state: TrainState) -> tuple[Program, list[Any]]:
        if not isinstance(state, TrainState):
            raise UsageError(
                f"Expected a TrainState, but got a {type(state).__name__}. "
                "Make one with trainer.init(model, key=key); step returns (state, metrics)."
            )
        arrays, signature = flatten(state := self._step.laid_out(state))
        if (program := self._programs.get(signature)) is None:
            program = self._programs[signature] = Program(self._step, state, self._donate)
        return program, arrays

    def _prepare(self, state: TrainState) -> tuple[Program, list[Array]]:
        program, arrays = self._program(state)
        return program, program.place(arrays)

    def _throttle(self) -> None:
        """Waits for the oldest step in flight. A refusal is raised while the caller has a state."""
        if len(self._in_flight) < _IN_FLIGHT:
            return
        if not (oldest := self._in_flight.popleft())["loss"].is_deleted():
            oldest["loss"].block_until_ready()
        raise_refusal(oldest, f"The batch of {_IN_FLIGHT} steps ago, which changed no weight,")
