"""Checking the steps of a `Trainer`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PRNGKeyArray, PyTree

from zoo._base import check_count
from zoo._kernels import Form
from zoo._sharding import arrays_in, checked_batch, mesh_from, weights_in, with_arrays
from zoo._train import Step, Trainer, TrainState, for_the_user
from zoo.testing._accumulation import check_accumulation
from zoo.testing._check import Check
from zoo.testing._closures import unplaced
from zoo.testing._judge import Judge
from zoo.testing._meshes import Meshes
from zoo.testing._mismatch import Difference
from zoo.testing._program import Results, Subject, Watch
from zoo.testing._results import weights_and_batch_on
from zoo.testing._shards import check_must_split, check_shards
from zoo.testing._values import on_host, perturbed

_MOST_IDLE_STEPS = 32


def assert_same_training(
    model: PyTree,
    loss_fn: Callable[..., Any],
    batch: PyTree,
    meshes: Meshes = None,
    optimizer: optax.GradientTransformation | None = None,
    model_state: PyTree = None,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    steps: int = 2,
    key: PRNGKeyArray | None = None,
    must_split: Sequence[str] = (),
    kernels: Sequence[Form] | None = None,
    **trainer_options: Any,
) -> list[Difference]:
    """Checks the `Trainer`'s step on each mesh against one device with reference kernels.

    It compares the loss and metrics, the gradients, the model's state, the updates, and the weights
    and optimizer state that result: in the first steps, and in one more at perturbed weights.
    Splits are checked as in `assert_same_outputs`.

    Args:
        model: any Equinox model.
        loss_fn: as in `Trainer`.
        batch: every step is on this one.
        optimizer: by default AdamW.
        model_state: the model's `eqx.nn.State`, if it has one.
        steps: how many to take.
        key: the source of the steps' randomness.
        meshes: one or several; by default a few that cover each axis that the model can use.
        rtol: as in `assert_same_outputs`.
        atol: likewise.
        must_split: likewise.
        kernels: likewise.
        trainer_options: `accumulation_steps`, `compute_dtype`, `trainable` and `split_optimizer`.
            Accumulation must give the gradients of the whole batch.

    Returns:
        The largest difference of each array, on each mesh and with each form of the kernels.

    Raises:
        Mismatch: names the faulty layer and line.
    """
    options = {"steps": steps, "key": key, "must_split": must_split, **trainer_options}
    check = training_check(
        model, loss_fn, batch, optimizer, model_state, Judge(rtol, atol), **options
    )
    return check.on_all(meshes, kernels)


class Arguments(NamedTuple):
    """Of a step that is checked.

    The optimizer gets one device's `gradients` on every mesh, in place of the mesh's own. Adam
    turns a gradient of pure rounding noise into a full-sized update, which would hide any fault.
    """

    state: TrainState
    gradients: PyTree
    batch: PyTree


def training_check(
    model: PyTree,
    loss_fn: Callable[..., Any],
    batch: PyTree,
    optimizer: optax.GradientTransformation | None,
    model_state: PyTree,
    judge: Judge,
    *,
    steps: int = 2,
    key: PRNGKeyArray | None = None,
    must_split: Sequence[str] = (),
    **trainer_options: Any,
) -> Check:
    check_count("steps", steps)
    optimizer = optax.adamw(1e-2) if optimizer is None else optimizer
    trainer = Trainer(unplaced(loss_fn), optimizer, mesh_from({}), **trainer_options)
    key = jax.random.key(0) if key is None else key
    state = trainer.init(model, key=key, model_state=model_state)
    first = Arguments(state, trainer._step.partition(state.model)[0], checked_batch(batch))
    first = with_arrays(first, on_host(first))

    def step(arguments: Arguments, mesh: Mesh, watch: Watch, **changes: Any) -> Results:
        changed = dataclasses.replace(trainer._step, mesh=mesh, observe=watch, **changes)
        return _step(changed, arguments)

    def shardings(mesh: Mesh) -> list[NamedSharding]:
        return weights_and_batch_on(mesh, first[:2], None, first.batch)

    def inspect(arguments: Arguments, results: Results, mesh: Mesh) -> None:
        over_data = trainer._step.split_optimizer
        check_shards(results["weight"], mesh, results["optimizer state"]["opt_state"], over_data)
        check_shards(results["gradient of"], mesh, None, over_data)
        check_must_split(results["weight"], mesh, must_split)

    casts = trainer._step.precision(state) is not None
    uncast = functools.partial(step, compute_dtype="float32") if casts else None
    subject = Subject(step, step, first, shardings, "loss", inspect=inspect, uncast=uncast)
    check = Check(subject, model, judge)
    last = _add_steps(check, first, steps)
    check.add_perturbed(lambda size: arrays_in(_perturbed(check, last, size)))
    if trainer._step.accumulation_steps > 1:
        check_accumulation(trainer._step, check.points, judge)
    return check


def _step(step: Step, arguments: Arguments) -> Results:
    seen: dict[str, PyTree] = {}

    def update(own: PyTree, opt_state: Any, params: PyTree, **extra: Any) -> Any:
        extra["grad"] = arguments.gradients
        updates, opt_state = step.optimizer.update(arguments.gradients, opt_state, params, **extra)
        seen.update(gradients=own, updates=updates)
        return updates, opt_state

    optimizer = optax.GradientTransformationExtraArgs(step.optimizer.init, update)
    new, metrics = dataclasses.replace(step, optimizer=optimizer).train(
        arguments.state, arguments.batch
    )
    return {
        "loss": metrics.pop("loss"),
        "metric": for_the_user(metrics),
        "gradient of": seen["gradients"],
        "model state": new.model_state,
        "update of": seen["updates"],
        "weight": new.model,
        "optimizer state": {"opt_state": new.opt_state},
    }


def _on_one_device(check: Check, arguments: Arguments) -> Results:
    return check.reference.unflatten(on_host(check.reference.run(arrays_in(arguments))))


def _with_gradients(check: Check, arguments: Arguments) -> Arguments:
    return arguments._replace(gradients=_on_one_device(check, arguments)["gradient of"])


def _after(arguments: Arguments, results: Results) -> Arguments:
    state, opt_state = arguments.state, results["optimizer state"]["opt_state"]
    step: Any = np.asarray(state.step + 1)
    new = TrainState(
        results["weight"], opt_state, step, state.key, results["model state"], state.held_in
    )
    return with_arrays(arguments, arrays_in(arguments._replace(state=new)))


def _add_steps(check: Check, arguments: Arguments, count: int) -> Arguments:
    """Gives the last one's. A warm-up from 0, or `MultiSteps`, is followed until it updates."""
    for step in range(1, count + _MOST_IDLE_STEPS):
        arguments = _with_gradients(check, arguments)
        results = _on_one_device(check, arguments)
        is_idle = _is_zero(results["update of"]) and not _is_zero(arguments.gradients)
        if step <= count or not is_idle:
            check.add(f" at step {step}", arrays_in(arguments))
        if step >= count and not is_idle:
            break
        arguments = _after(arguments, results)
    return arguments


def _is_zero(tree: PyTree) -> bool:
    return not any(np.any(x) for x in arrays_in(tree))


def _perturbed(check: Check, arguments: Arguments, size: float) -> Arguments:
    """Only weights that are trained. One that gets no gradient even then is a table, and stays."""

    def with_moved(paths: set[str]) -> Arguments:
        leaves = weights_in(arguments.state.model)
        arrays = perturbed(leaves, [leaf.path in paths for leaf in leaves], size)
        model = with_arrays(arguments.state.model, arrays)
        return _with_gradients(check, eqx.tree_at(lambda a: a.state.model, arguments, model))

    trained = {leaf.path for leaf in weights_in(arguments.gradients)}
    moved = with_moved(trained)
    tables = {leaf.path for leaf in weights_in(moved.gradients) if _is_zero(leaf.value)}
    return with_moved(trained - tables) if tables else moved
