"""Compiling a training step from shapes, and reporting on it."""

import dataclasses
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from zoo._analysis.advice import advise
from zoo._analysis.chips import chip_of
from zoo._analysis.collectives import collectives_in
from zoo._analysis.hlo import Module
from zoo._analysis.report import Memory, StepReport, Weight
from zoo._analysis.scopes import with_scopes
from zoo._analysis.work import kernels
from zoo._errors import UsageError
from zoo._sharding.annotations import is_shaped, weights_in
from zoo._sharding.layout import Placement, idle_axes, layout
from zoo._sharding.mesh import sizes_of
from zoo._train.feed import checked_batch
from zoo._train.flops import count_flops
from zoo._train.program import Program, flatten
from zoo._train.state import TrainState
from zoo._train.step import Step
from zoo._train.trainer import Trainer
from zoo.nn import Block


def abstract_state(step: Step, model: PyTree, model_state: PyTree) -> TrainState:
    if isinstance(model, TrainState):
        model, model_state = model.model, model.model_state
    model, model_state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if is_shaped(x) else x,
        (model, model_state),
    )

    def make(model: PyTree, model_state: PyTree) -> TrainState:
        opt_state = step.optimizer_state(model)
        return TrainState(model, opt_state, jnp.int32(0), jax.random.key(0), model_state)

    return eqx.filter_eval_shape(make, model, model_state)


def trace(step: Step, state: TrainState, batch: PyTree, donate: bool = True) -> jax.stages.Traced:
    return Program(step, state, donate).trace(flatten(state)[0], batch)


def explain(
    trainer: Trainer,
    model: PyTree,
    batch: PyTree,
    *,
    model_state: PyTree = None,
    memory_limit: int | None = None,
) -> StepReport:
    """Compiles the trainer's step for its mesh, and reports what it holds, moves and computes.

    Nothing is allocated or run.

    Args:
        trainer: gives the loss, the optimizer and the mesh.
        model: real, or shapes from `eqx.filter_eval_shape`; or a `TrainState`.
        batch: one batch, real or as shapes.
        model_state: the model's `eqx.nn.State`, if it has one.
        memory_limit: in bytes per device; by default the device's own.
    """
    state = abstract_state(trainer._step, model, model_state)
    return explain_step(trainer._step, state, checked_batch(batch), trainer._donate, memory_limit)


def explain_step(
    step: Step, state: TrainState, batch: PyTree, donate: bool, limit: int | None
) -> StepReport:
    def scoped_loss(model: PyTree, *args: Any, **kwargs: Any) -> Any:
        return step.loss_fn(with_scopes(model), *args, **kwargs)

    mesh, sizes, unread = step.mesh, sizes_of(step.mesh), []
    try:
        traced = trace(dataclasses.replace(step, loss_fn=scoped_loss), state, batch, donate)
    except Exception:  # the loss may compare the model's structure with another tree's
        traced = trace(step, state, batch, donate)
        unread.append(
            "Which layer causes each collective: the loss needs the model's exact classes."
        )
    chip, placements = chip_of(list(mesh.devices.flat)), layout(state, sizes)
    held = {part: bytes_held(placements, part, sizes) for part in ("model", "opt_state")}
    with jax.set_mesh(mesh):
        hlo, total, temporaries = _compile(traced, sum(held.values()))
    collectives, work = [], []
    if hlo:
        module = Module(hlo)
        collectives = collectives_in(module, mesh.shape, [leaf.path for leaf in weights_in(state)])
        work, unread = list(kernels(module)), unread + module.unread
    else:
        unread.append("Collectives and time: the compiler gives no program that does not fit.")
    other = max(total - temporaries - sum(held.values()), 0)
    limit = chip.memory if limit is None else limit
    report = StepReport(
        mesh,
        step.accumulation_steps,
        [x.shape for x in jax.tree.leaves(batch)],
        None if step.compute_dtype is None else jnp.dtype(step.compute_dtype).name,
        [_weight(p, sizes) for p in layout(state.model, sizes)],
        Memory(held["model"], held["opt_state"], temporaries, other, limit),
        collectives,
        count_flops(traced.jaxpr.jaxpr),
        sum(k.flops * k.runs for k in work),
        sum(chip.computing(k.flops, k.bytes) * k.runs for k in work),
        sum(chip.communicating(c.kind, c.bytes, c.devices, c.count) for c in collectives),
        idle_axes(state.model, sizes),
        unread,
        hlo,
    )
    blocks = jax.tree.leaves(state.model, is_leaf=lambda x: isinstance(x, Block))
    advice = advise(report, any(isinstance(x, Block) and x.sequence_parallel for x in blocks))
    return dataclasses.replace(report, advice=[*report.advice, *advice])


def _bytes(placement: Placement, sizes: Mapping[str, int]) -> int:
    return math.prod(placement.shard_shape(sizes)) * placement.leaf.value.dtype.itemsize


def bytes_held(placements: list[Placement], part: str, sizes: Mapping[str, int]) -> int:
    return sum(_bytes(p, sizes) for p in placements if p.leaf.path.split(".")[0] == part)


def _compile(traced: jax.stages.Traced, state_bytes: int) -> tuple[str, int, int]:
    """The program, the bytes it needs on a device, and the temporaries among them."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers")
            compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        if not (used := re.search(r"(?:Used |temporaries \(|size=)([\d.]+)([KMGT]?)", str(error))):
            raise UsageError(f"The step does not fit: {str(error).splitlines()[0]}") from error
        needed = int(float(used[1]) * 1024 ** " KMGT".index(used[2] or " "))
        total = max(needed, state_bytes) if used[0].startswith("Used") else needed + state_bytes
        return "", total, total - state_bytes
    found: Any = compiled.memory_analysis()
    # Not peak_memory_in_bytes, which leaves the temporaries out on a CPU.
    total = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return compiled.as_text() or "", total + found.temp_size_in_bytes, found.temp_size_in_bytes


def _weight(placement: Placement, sizes: Mapping[str, int]) -> Weight:
    leaf, reasons = placement.leaf, list(placement.problems)
    if not reasons and not any(placement.groups):
        named = [axis for group in leaf.split.groups for axis in group]
        reasons = [f"the mesh has no {' or '.join(named)}" if named else "it is REPLICATED"]
        if "fsdp" in sizes:
            reasons.append("too small for fsdp")
    groups, reason = tuple(placement.groups), "; ".join(reasons) or None
    shard_shape, size = placement.shard_shape(sizes), _bytes(placement, sizes)
    undivided = bool(placement.problems)
    return Weight(
        leaf.path,
        leaf.shape,
        leaf.split,
        groups,
        shard_shape,
        size,
        reason,
        undivided,
        leaf.is_bias,
    )
