"""Checking a recipe on many meshes."""

from collections.abc import Iterator

import jax
from jax.sharding import Mesh

from zoo._base import plural
from zoo._runs import Recipe, first_batch, model_for, trainer_options
from zoo._sharding import checked_batch, describe, layout, mesh_from, sizes_of, to_host
from zoo._train import Trainer, TrainState
from zoo.testing._accumulation import REMEDY, change_by_accumulation
from zoo.testing._judge import Judge
from zoo.testing._meshes import every_mesh, listed_kernels
from zoo.testing._training import training_check

_KINDS = {"loss": "loss", "gradient of": "gradients", "update of": "updates"}


def check_recipe(recipe: Recipe, mesh: Mesh | None) -> Iterator[str]:
    """Lines of a table of the largest differences, on one mesh or on every one that fits."""
    model, model_state = model_for(recipe, mesh_from({}))
    check = training_check(
        model,
        recipe.loss_fn,
        first_batch(recipe, model),
        recipe.optimizer,
        model_state,
        Judge(),
        **trainer_options(recipe, model),
    )
    meshes = [mesh] if mesh else every_mesh(model, check.axes_used_by_hand)
    width, passed = max(len(describe(mesh)) for mesh in meshes), 0
    titles = "".join(f"{title:>11}" for title in _KINDS.values())
    yield f"{'mesh':<{width}}{'split':>8}{titles}  closest to its limit"
    for mesh, found in check.on_those_that_fit(meshes, listed_kernels(None)):
        placements = layout(model, sizes_of(mesh))
        split = f"{sum(any(p.groups) for p in placements)}/{len(placements)}"
        largest = "".join(f"{max(d.error for d in found if d.kind == k):>11.1e}" for k in _KINDS)
        worst = max((d for d in found if d.allowed), key=lambda d: d.error / d.allowed)
        closest = f"{worst.error / worst.allowed:>4.0%} {worst.kind} {worst.name}"
        passed += 1
        yield f"{describe(mesh):<{width}}{split:>8}{largest}  {closest}"
    refused = f" A shard_map refused the sizes of {len(meshes) - passed} more."
    yield f"Passed on {plural(passed, 'mesh', 'es')}." + refused * (passed < len(meshes))


def why_not_accumulate(recipe: Recipe, mesh: Mesh) -> str | None:
    """None if the recipe's microbatches give the loss of its whole batch."""
    model, model_state = model_for(recipe, mesh)
    step = Trainer(recipe.loss_fn, recipe.optimizer, mesh, **trainer_options(recipe, model))._step
    state = TrainState(model, None, jax.numpy.int32(0), jax.random.key(0), model_state)
    change = change_by_accumulation(step, state, to_host(checked_batch(first_batch(recipe, model))))
    return change and f"{change}. {REMEDY}"
