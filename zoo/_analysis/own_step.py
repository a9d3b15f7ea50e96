"""Explaining a step that the user wrote."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jax.sharding import Mesh, NamedSharding

from zoo._analysis.advice import with_advice
from zoo._analysis.compiled import report_on
from zoo._analysis.report import StepReport
from zoo._base import UsageError
from zoo._sharding import arrays_in, layout, parts_of, shape_of, sizes_of, weights_in, with_arrays


def explain_own_step(
    step: Callable[..., Any], arguments: Sequence[Any], mesh: Mesh | None, limit: int | None
) -> StepReport:
    """An array on the mesh stays as it is there. Any other weight is taken to be as annotated."""
    if not callable(step):
        raise UsageError(f"explain takes a Trainer or a jitted step, not a {type(step).__name__}.")
    mesh = mesh or _mesh_of(arguments)
    models = tuple(f"{path}." for path in parts_of(arguments, eqx.Module))
    weights, optimizer, batch_shapes, paths, shapes = [], [], [], [], []
    for placement in layout(arguments, sizes_of(mesh)):
        leaf, sharding = placement.leaf, getattr(placement.leaf.value, "sharding", None)
        is_state = leaf.follows is not None or leaf.path.startswith(models)
        if getattr(sharding, "mesh", None) == mesh:
            placement = dataclasses.replace(placement, groups=_groups(sharding, len(leaf.shape)))
        else:
            sharding = NamedSharding(mesh, placement.spec) if is_state else None
        shapes.append(shape_of(leaf.value, sharding))
        if leaf.follows is not None:
            optimizer.append(placement)
        elif is_state:
            weights.append(placement)
        elif leaf.shape:
            batch_shapes.append(leaf.shape)
        paths.append(f"model.{leaf.path}" if is_state and leaf.follows is None else leaf.path)

    def flat_step(arrays: list[Any]) -> list[Any]:
        return arrays_in(step(*with_arrays(arguments, arrays)))

    with jax.set_mesh(mesh):
        traced = _trace_with_donation(flat_step, shapes)
    report = report_on(traced, mesh, paths, weights, optimizer, limit)
    return with_advice(dataclasses.replace(report, batch_shapes=batch_shapes), arguments)


def _trace_with_donation(step: Callable[[list[Any]], Any], shapes: list[Any]) -> jax.stages.Traced:
    """Called inside another jit, a step donates nothing. So the outer one donates as it would."""
    jaxpr = jax.make_jaxpr(step)(shapes).jaxpr
    given_up = {
        id(variable)
        for equation in jaxpr.eqns
        for variable, donated in zip(
            equation.invars, equation.params.get("donated_invars", ()), strict=False
        )
        if donated
    }
    donated = [i for i, variable in enumerate(jaxpr.invars) if id(variable) in given_up]
    return jax.jit(lambda *arrays: step(list(arrays)), donate_argnums=donated).trace(*shapes)


def _mesh_of(arguments: Sequence[Any]) -> Mesh:
    for leaf in weights_in(arguments):
        if isinstance(mesh := getattr(getattr(leaf.value, "sharding", None), "mesh", None), Mesh):
            return mesh
    raise UsageError("No argument is on a mesh. Place the model with zoo.shard, or pass mesh=.")


def _groups(sharding: Any, rank: int) -> list[tuple[str, ...]]:
    sizes, spec = sizes_of(sharding.mesh), [*sharding.spec, *[None] * rank][:rank]
    named = (axes if isinstance(axes, tuple) else (axes,) for axes in spec)
    return [tuple(axis for axis in axes if axis in sizes) for axes in named]
