"""Explaining and planning a recipe."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from zoo._analysis.explain import explain
from zoo._analysis.plan import plan
from zoo._analysis.report import Report
from zoo._runs.recipe import Recipe, abstract_model, first_batch, trainer_for
from zoo._sharding.mesh import mesh_from


def explain_recipe(recipe: Recipe, mesh: Mesh, memory_limit: int | None) -> Report:
    model, model_state = abstract_model(recipe)
    trainer, batch = trainer_for(recipe, mesh, model), first_batch(recipe)
    return explain(trainer, model, batch, model_state=model_state, memory_limit=memory_limit)


def plan_recipe(
    recipe: Recipe, devices: Sequence[Any] | None, memory_limit: int | None, **options: Any
) -> list[Report]:
    model, model_state = abstract_model(recipe)
    trainer, batch = trainer_for(recipe, mesh_from({}), model), first_batch(recipe)
    return plan(trainer, model, batch, devices, memory_limit, model_state=model_state, **options)


def planned(
    recipe: Recipe, devices: Sequence[Any] | None, memory_limit: int | None
) -> tuple[Recipe, Mesh]:
    """The best mesh, and the recipe with the accumulation that it needs there."""
    best = plan_recipe(recipe, devices, memory_limit)[0]
    return dataclasses.replace(recipe, accumulation_steps=best.accumulation_steps), best.mesh
