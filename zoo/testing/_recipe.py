"""Checking a recipe on many meshes."""

import warnings
from collections.abc import Iterator, Sequence

from jax.sharding import Mesh

from zoo._base import ShardingWarning
from zoo._runs import Recipe, first_batch, model_for, trainer_options
from zoo._sharding import describe, layout, mesh_from, sizes_of
from zoo.testing._equivalence import assert_same_training

_KINDS = {"loss": "loss", "gradient of": "gradients", "weight": "weights"}


def check_recipe(recipe: Recipe, meshes: Sequence[Mesh]) -> Iterator[str]:
    """Lines of a table of the largest differences. Raises at the first mesh that differs."""
    model, model_state = model_for(recipe, mesh_from({}))
    batch, width = first_batch(recipe), max(len(describe(mesh)) for mesh in meshes)
    titles = "".join(f"{title:>11}" for title in _KINDS.values())
    yield f"{'mesh':<{width}}{'split':>8}{titles}  closest to its limit"
    for mesh in meshes:
        with warnings.catch_warnings(action="ignore", category=ShardingWarning):
            found = assert_same_training(
                model,
                recipe.loss_fn,
                batch,
                mesh,
                recipe.optimizer,
                model_state,
                **trainer_options(recipe, model),
            )
        placements = layout(model, sizes_of(mesh))
        split = f"{sum(any(p.groups) for p in placements)}/{len(placements)}"
        largest = "".join(f"{max(d.error for d in found if d.kind == k):>11.1e}" for k in _KINDS)
        worst = max((d for d in found if d.allowed), key=lambda d: d.error / d.allowed)
        closest = f"{worst.error / worst.allowed:>4.0%} {worst.kind} {worst.name}"
        yield f"{describe(mesh):<{width}}{split:>8}{largest}  {closest}"
