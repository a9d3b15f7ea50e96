"""Compiling a training step from shapes, and reporting on it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import PyTree

from zoo._analysis.advice import as_far_as_known, with_advice
from zoo._analysis.compiled import report_on
from zoo._analysis.flops import products
from zoo._analysis.infer.splits import infer_splits
from zoo._analysis.own_step import explain_own_step
from zoo._analysis.portable import report_or_portable
from zoo._analysis.report import StepReport
from zoo._analysis.scopes import with_scopes
from zoo._base import UsageError
from zoo._kernels import kernel_in
from zoo._sharding import (
    Placement,
    Split,
    annotate,
    checked_batch,
    is_shaped,
    layout,
    mesh_of,
    parts_of,
    shape_of,
    sizes_of,
    usable_axes,
    walk,
    weights_in,
)
from zoo._train import Program, Step, Trainer, TrainState, flatten
from zoo.nn import Stack

_ABSENT: Any = ...  # None is a batch, and may be an argument of a step


def abstract_state(step: Step, model: PyTree, model_state: PyTree) -> TrainState:
    given = None
    if isinstance(model, TrainState):
        model, model_state, given = model.model, model.model_state, model.held_in
    model, model_state = jax.tree.map(
        lambda x: shape_of(x) if is_shaped(x) else x,
        (model, model_state),
    )

    def make(model: PyTree, model_state: PyTree) -> TrainState:
        model, held_in = step.with_wide_weights(model)
        opt_state, key = step.optimizer_state(model), jax.random.key(0)
        state = TrainState(model, opt_state, jnp.int32(0), key, model_state, held_in or given)
        return step.laid_out(state)

    return eqx.filter_eval_shape(make, model, model_state)


def trace(step: Step, state: TrainState, batch: PyTree, donate: bool = True) -> jax.stages.Traced:
    return Program(step, state, donate).trace(flatten(state)[0], batch)


def explain(
    trainer: Trainer | Callable[..., Any],
    model: PyTree = _ABSENT,
    batch: PyTree = _ABSENT,
    *more: Any,
    model_state: PyTree = None,
    memory_limit: int | None = None,
    infer: bool = False,
    mesh: Mesh | None = None,
) -> StepReport:
    """Compiles a training step for its mesh, and reports what it holds, moves and computes.

    Nothing is allocated or run. Your own jitted step is explained as `explain(step, *arguments)`.

    Args:
        trainer: gives the loss, the optimizer and the mesh. Or your own step.
        model: real, or shapes from `eqx.filter_eval_shape`; or a `TrainState`.
        batch: one batch, real or as shapes.
        more: the further arguments of your own step.
        model_state: the model's `eqx.nn.State`, if it has one.
        memory_limit: in bytes per device; by default the device's own.
        infer: whether a model with no `tensor` splits gets those of `zoo.infer_splits`.
        mesh: for your own step; by default the one that its arguments are on.
    """
    arguments = [x for x in (model, batch, *more) if x is not _ABSENT]
    if not isinstance(trainer, Trainer):
        if infer or model_state is not None:
            raise UsageError("infer and model_state need a Trainer, which knows the loss.")
        own_step = functools.partial(explain_own_step, trainer, arguments, mesh, memory_limit)
        return as_far_as_known(report_or_portable(own_step, arguments, mesh or mesh_of(arguments)))
    if len(arguments) != 2 or mesh is not None:
        raise UsageError("With a Trainer, call explain(trainer, model, batch). It has its mesh.")
    step, batch = trainer._step, checked_batch(batch)
    state = abstract_state(step, model, model_state)
    inferred = inferred_splits(step, state, batch, step.mesh.shape.get("tensor", 1), infer)
    if infer:
        step, state = annotated(step, state, inferred)
    report = as_far_as_known(explain_step(step, state, batch, trainer._donate, memory_limit))
    return dataclasses.replace(report, inferred=inferred, inferred_applied=infer and bool(inferred))


def inferred_splits(
    step: Step, state: TrainState, batch: PyTree, tensor: int, needed: bool
) -> dict[str, Split]:
    """For a model that has no `tensor` splits of its own."""
    if "tensor" in usable_axes(state.model):
        return {}
    try:
        return infer_splits(
            state.model, step.loss_fn, batch, state.model_state, tensor=max(tensor, 2)
        )
    except Exception:  # a loss may need its mesh, and then only the advice is lost
        if needed:
            raise
        return {}


def annotated(step: Step, state: TrainState, splits: dict[str, Split]) -> tuple[Step, TrainState]:
    return with_model(step, state, annotate(state.model, splits))


def with_model(step: Step, state: TrainState, model: PyTree) -> tuple[Step, TrainState]:
    """For one with the same weights, but other marks or settings."""
    if not callable(step.trainable) or isinstance(step.trainable, eqx.Module):
        # A tree of booleans, which must have the new structure.
        trained = {
            leaf.path for leaf in weights_in(eqx.filter_eval_shape(step.partition, state.model)[0])
        }
        flags = [leaf.path in trained for leaf in walk(model)]
        step = dataclasses.replace(
            step, trainable=jax.tree.unflatten(jax.tree.structure(model), flags)
        )
    return step, abstract_state(step, dataclasses.replace(state, model=model), None)


def explain_step(
    step: Step, state: TrainState, batch: PyTree, donate: bool, limit: int | None
) -> StepReport:
    return report_or_portable(
        lambda: _report(step, state, batch, donate, limit), state.model, step.mesh
    )


def _report(
    step: Step, state: TrainState, batch: PyTree, donate: bool, limit: int | None
) -> StepReport:
    sizes, unread = sizes_of(step.mesh), []
    try:
        traced = trace(dataclasses.replace(step, observe=with_scopes), state, batch, donate)
    except Exception:  # the loss may compare the model's structure with another tree's
        traced = trace(step, state, batch, donate)
        unread.append(
            "Which layer causes each collective: the loss needs the model's exact classes."
        )
    paths, weights = [leaf.path for leaf in weights_in(state)], layout(state.model, sizes)
    report = report_on(traced, step.mesh, paths, weights, optimizer_layout(state, sizes), limit)
    report = dataclasses.replace(
        report,
        accumulation_steps=step.accumulation_steps,
        remat=remat_of(state.model),
        split_optimizer=step.split_optimizer,
        batch_shapes=[x.shape for x in jax.tree.leaves(batch)],
        compute_dtype=None if (dtype := step.precision(state)) is None else jnp.dtype(dtype).name,
        unread=unread + report.unread,
    )
    return with_advice(report, state.model)


def kernels_of(step: Step, model: PyTree, batch: PyTree) -> list[str]:
    """Their names, from a trace alone."""
    traced = trace(step, abstract_state(step, model, None), batch, True)
    names = {kernel_in(product.scopes) for product in products(traced.jaxpr.jaxpr)}
    return sorted(filter(None, names))


def remat_of(model: PyTree) -> bool | str:
    """That of its first Stack that has any."""
    settings = (stack.remat for stack in parts_of(model, Stack).values())
    remat = next(filter(None, settings), False)
    return "a policy" if callable(remat) else remat


def optimizer_layout(state: TrainState, sizes: Mapping[str, int]) -> list[Placement]:
    return [placement for placement in layout(state, sizes) if placement.leaf.follows is not None]
