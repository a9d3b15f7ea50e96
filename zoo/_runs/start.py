"""The first state of a run, and the record of what it is."""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh

from zoo._base import staged
from zoo._pretrained import CONFIG, from_pretrained, is_of_a_checkpoint
from zoo._runs.base import COPY, Base, paths_by_contents, shared_with
from zoo._runs.description import describe_model, is_of_ours
from zoo._runs.directory import RunDirectory
from zoo._runs.earlier import is_temporary
from zoo._runs.recipe import Recipe, keys_for, loading_options, model_for, task_of, trainer_for
from zoo._runs.reference import reference_fields, with_reference
from zoo._runs.stand_in import blank_model, is_stand_in, keep_settings
from zoo._sharding import Split, on_first_host, parts_of
from zoo._tasks import Task
from zoo._train import Trainer, TrainState, keeps_an_average
from zoo.lora import Adapted
from zoo.models import Extras, Layout


class Start(NamedTuple):
    trainer: Trainer
    state: TrainState
    task: Task
    recipe: Recipe  # whose batches have the fields of its reference


def start_run(
    run: RunDirectory,
    name: str,
    config: Any,
    recipe: Recipe,
    mesh: Mesh,
    inferred: Mapping[str, Split],
) -> Start:
    """Builds the model, and writes the run's files unless it has begun already."""
    base, pretrained = _read_base(run, recipe, mesh)
    layout = Extras.of(pretrained.config).layout if base else Layout()
    in_base = paths_by_contents(pretrained) if base and recipe.trainable else {}
    model, model_state = model_for(recipe, mesh, pretrained)
    trainer = trainer_for(recipe, mesh, model, gradient_norm=True)
    trainer._own_run = True
    state = trainer.init(model, key=keys_for(recipe)[1], model_state=model_state)
    del model, pretrained
    if in_base and parts_of(state.model, Adapted):
        trainer._shared = shared_with(in_base, trainer._step.partition(state.model)[1])
    must_copy = recipe.pretrained is not None and is_temporary(recipe.pretrained)
    if base is not None and must_copy:
        base = dataclasses.replace(base, name=COPY)
    averaged = keeps_an_average(state.opt_state)  # then the model alone is not enough
    description = None if averaged else describe_model(state.model)
    task, is_ours = task_of(recipe, state.model), description and is_of_ours(description)
    record = {
        "recipe": str(Path(name).resolve()) if name.endswith(".py") else name.replace("_", "-"),
        "working_directory": None if is_ours else os.getcwd(),
        "config": dataclasses.asdict(config),
        "model": description,
        "base": base and dataclasses.asdict(base),
        "inferred_splits": {path: dataclasses.asdict(split) for path, split in inferred.items()},
        "averaged": averaged,
        **task.stored(),
    }
    on_first_host(lambda: run.start(record, recipe.tokenizer))
    if base is not None and not run.has_progress:
        if must_copy:
            _copy_base(str(recipe.pretrained), run)
        if not trainer._shared:
            on_first_host(lambda: keep_settings(run, base, layout))
    return Start(trainer, state, task, _with_reference(recipe, run, trainer, state))


def _with_reference(
    recipe: Recipe, run: RunDirectory, trainer: Trainer, state: TrainState
) -> Recipe:
    if (reference := recipe.reference) is None:
        return recipe

    def compute(batch: Any) -> dict[str, Any]:
        precision = trainer._step.precision(state)
        return reference_fields(reference, state.model, batch, trainer.mesh, precision)

    is_blank = recipe.pretrained is not None and is_stand_in(recipe.pretrained)
    changes: dict[str, Any] = {
        field: with_reference(
            batches, None if is_blank else compute, run.path / f"{file}.npz", run.has_progress
        )
        for field, file in (("batches", "reference"), ("eval_batches", "eval-reference"))
        if (batches := getattr(recipe, field)) is not None
    }
    return dataclasses.replace(recipe, **changes)


def _copy_base(source: str, run: RunDirectory) -> None:
    with staged(run.path / COPY, CONFIG) as (folder, plan):
        there = [path.name for path in (run.path / COPY).iterdir()]
        plan.deleted = list(filter(is_of_a_checkpoint, there))  # of a start that failed
        shutil.copytree(source, folder, dirs_exist_ok=True)


def _read_base(run: RunDirectory, recipe: Recipe, mesh: Mesh) -> tuple[Base | None, Any]:
    """A run that has begun keeps its base. One of format 1 has none, and whole checkpoints."""
    if recipe.pretrained is None:
        return None, None
    options = loading_options(recipe)
    if run.has_progress and (base := run.base()) is not None:
        if is_stand_in(recipe.pretrained):
            return base, blank_model(recipe.pretrained, mesh, **options)
        return base, base.load(run.path, mesh, **options)
    model = from_pretrained(recipe.pretrained, mesh, **options)
    if run.has_progress:
        return None, model
    return Base.pin(recipe.pretrained, *map(options.get, ("revision", "dtype", "bits"))), model
