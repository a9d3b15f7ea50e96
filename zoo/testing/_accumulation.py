"""Checking that microbatches give what the whole batch gives."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import PyTree

from zoo._sharding import arrays_in, lengths_of, with_arrays
from zoo._train import Step, TrainState
from zoo.testing._check import Point
from zoo.testing._judge import Expected, Judge, Row, is_finite
from zoo.testing._mismatch import Mismatch
from zoo.testing._program import Program, Results, Subject, Trial, Watch
from zoo.testing._results import weights_and_batch_on
from zoo.testing._values import on_host

REMEDY = (
    "Accumulation takes the mean of the microbatches' losses. If yours is a mean over some items, "
    "such as unmasked ones, return zoo.Loss(value, weight=their_count). One that compares examples "
    "with each other needs the whole batch at once."
)


def check_accumulation(step: Step, points: Sequence[Point], judge: Judge) -> None:
    """Randomness and the model's state differ by design.

    So every draw gives one fixed number, and the model is in inference mode.
    """
    arguments = points[0].expected.reference.subject.arguments
    states = [with_arrays(arguments, point.expected.arrays) for point in points]

    def gradients(step: Step, state: TrainState, batch: PyTree) -> Results:
        def keep(gradients: PyTree, opt_state: None, params: PyTree, **_: Any) -> Any:
            found["gradient of"] = gradients
            return gradients, None

        found: Results = {"loss": None}
        step = dataclasses.replace(
            step, optimizer=optax.GradientTransformationExtraArgs(step.optimizer.init, keep)
        )
        new, metrics = dataclasses.replace(step, observe=eqx.nn.inference_mode).train(state, batch)
        return found | {"loss": metrics["loss"], "model state": new.model_state}

    pairs = [(dataclasses.replace(x.state, opt_state=None), x.batch) for x in states]
    whole, in_parts = _programs(gradients, step, Trial.of_reference(), pairs[0])
    for pair in (pairs[0], pairs[-1]):
        expected = Expected(whole, arrays_in(pair))
        new_state = whole.unflatten(expected.values)["model state"]
        if not _are_equal(new_state, pair[0].model_state):
            return  # it changes even in inference mode, so later microbatches see another
        if is_finite(expected) and (wrong := judge(in_parts, expected).wrong):
            raise Mismatch(
                f"The loss is changed by accumulation_steps={step.accumulation_steps}: "
                f"{_difference(wrong[0])}, even on one device.\n{REMEDY}",
                layer="loss",
                direction="forward" if wrong[0].name.kind == "loss" else "backward",
                mesh=step.mesh,
            )


def change_by_accumulation(step: Step, state: TrainState, batch: PyTree) -> str | None:
    """How accumulation changes a step that is too large to take whole, if it does.

    Each microbatch's loss is compared with that of its parts, in the forward pass alone.
    """
    if arrays_in(state.model_state):
        return "the model's state would see only a microbatch at a time"
    if len(lengths := lengths_of(batch)) != 1:
        return "the batch's fields differ in length"
    (length,) = lengths
    rows = min(length, max(2, length // step.accumulation_steps))

    def loss(step: Step, state: TrainState, batch: PyTree) -> Results:
        return {"loss": step.evaluate(state, batch, jax.numpy.uint32(0))[1]["loss"]}

    def rows_from(start: int) -> PyTree:
        return jax.tree.map(lambda x: x[start : start + rows] if x.ndim else x, batch)

    # Half of them straddle two microbatches, whose masks may differ from each other's alone.
    starts = range(0, length - rows + 1, max(rows // 2, 1))
    halves = dataclasses.replace(step, accumulation_steps=2)
    whole, in_parts = _programs(loss, halves, Trial(step.mesh, "plain"), (state, rows_from(0)))
    for start in starts:
        expected = Expected(whole, on_host((state, rows_from(start))))
        if wrong := Judge()(in_parts, expected).wrong:
            return _difference(wrong[0])
    return None


def _programs(function: Any, step: Step, trial: Trial, arguments: Any) -> tuple[Program, Program]:
    """For the whole batch, and for its parts."""

    def with_parts(count: int) -> Any:
        def run(arguments: Any, mesh: Mesh, watch: Watch) -> Results:
            return function(dataclasses.replace(step, accumulation_steps=count), *arguments)

        return run

    def shardings(mesh: Mesh) -> Any:
        return weights_and_batch_on(mesh, arguments[0], None, arguments[1])

    in_parts, whole = with_parts(step.accumulation_steps), with_parts(1)
    subject = Subject(in_parts, whole, arguments, shardings, fixed_randomness=True)
    return Program(subject, whole, trial), Program(subject, in_parts, trial)


def _are_equal(first: PyTree, second: PyTree) -> bool:
    return all(map(np.array_equal, arrays_in(first), arrays_in(second)))


def _difference(row: Row) -> str:
    share = f"{row.error / row.size:.1%}" if row.size else f"{row.error:.3g}"
    return f"the {row.name} differs from the whole batch's by {share}"
