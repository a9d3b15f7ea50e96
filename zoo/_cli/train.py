"""Running a recipe into a run directory."""

import dataclasses
import os
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from rich.console import Console

from zoo._checkpoint.load import steps_in
from zoo._checkpoint.save import locked
from zoo._cli.devices import check_every_host_takes_part, describe_devices
from zoo._cli.display import ProgressDisplay, draw_curves, format_report
from zoo._runs.description import describe_model
from zoo._runs.directory import RunDirectory
from zoo._runs.recipe import Recipe, keys_for, model_for, trainer_for, with_splits
from zoo._sharding.hosts import on_first_host
from zoo._sharding.layout import arrays_in
from zoo._sharding.mesh import describe
from zoo._sharding.show import mesh_picture, weights_table
from zoo._sharding.split import Split
from zoo._storage import local_path
from zoo._train.fit import Report
from zoo._train.optimizers import keeps_an_average
from zoo._train.state import TrainState
from zoo.data import ImageSource
from zoo.data._batches import Batches
from zoo.data._text import Windows


def _new_directory(name: str) -> Path:
    now = int(multihost_utils.broadcast_one_to_all(np.uint32(time.time())))
    return Path("runs") / f"{Path(name).stem}-{time.strftime('%Y%m%d-%H%M%S', time.localtime(now))}"


def run_recipe(
    name: str,
    config: Any,
    recipe: Recipe,
    mesh: Mesh,
    out: Path | None,
    inferred: Mapping[str, Split],
) -> None:
    """Trains, or goes on training. Only the first host prints and writes logs."""
    check_every_host_takes_part(mesh)
    run, started = RunDirectory(local_path(out or _new_directory(name))), time.monotonic()
    console = Console(highlight=False, markup=False, quiet=jax.process_index() != 0)
    on_first_host(lambda: run.check_usable(name, config))  # before anything is written there
    with locked(run.path):
        on_first_host(lambda: run.check_usable(name, config))
        console.print(f"Mesh {describe(mesh)} on {describe_devices(mesh.size)}", mesh_picture(mesh))
        for use, batches in (("Training", recipe.batches), ("Evaluating", recipe.eval_batches)):
            if isinstance(batches, Batches) and isinstance(batches.source, ImageSource | Windows):
                console.print(f"{use} on {batches.source}", soft_wrap=True)
        if not inferred and run.has_progress and (inferred := run.inferred_splits()):
            console.print("Applying the tensor splits that were inferred for this run")
            recipe = with_splits(recipe, inferred)
        model, model_state = model_for(recipe, mesh)
        trainer = trainer_for(recipe, mesh, model)
        state = trainer.init(model, key=keys_for(recipe)[1], model_state=model_state)
        del model
        console.print(weights_table(state.model))
        if recipe.trainable is not None:
            trained, frozen = (
                sum(x.size for x in arrays_in(part))
                for part in trainer._step.partition(state.model)
            )
            console.print(f"Training {trained:,} of {trained + frozen:,} parameters")
        averaged = keeps_an_average(state.opt_state)  # then the model alone is not enough
        model_description = None if averaged else describe_model(state.model)
        record = {
            "recipe": str(Path(name).resolve()) if name.endswith(".py") else name.replace("_", "-"),
            "working_directory": None if model_description else os.getcwd(),
            "config": dataclasses.asdict(config),
            "model": model_description,
            "inferred_splits": {p: dataclasses.asdict(split) for p, split in inferred.items()},
            "averaged": averaged,
            "classes": recipe.classes,
            "images": _image_format(recipe),
        }
        on_first_host(lambda: run.start(record, recipe.tokenizer))
        display = ProgressDisplay(console, recipe.steps or _length(recipe.batches))
        if steps := steps_in(run.checkpoints):
            display.say(
                f"Resuming from the checkpoints in {run.path}, the newest of step {steps[-1]}"
            )

        def log(_: TrainState, report: Report) -> None:
            on_first_host(lambda: run.log(report))
            display.say(format_report(report))

        try:
            with display:
                trainer.fit(
                    state,
                    recipe.batches,
                    recipe.steps,
                    recipe.eval_batches,
                    run.checkpoints,
                    [log],
                    eval_every=recipe.eval_every,
                    checkpoint_every=recipe.checkpoint_every,
                    progress=display.advance,
                )
        except (KeyboardInterrupt, SystemExit):
            saved = max(steps_in(run.checkpoints), default=0)
            flag = f" with --out {run.path}" if out is None else ""
            display.say(f"Stopped, and saved at step {saved}. To go on, repeat the command{flag}")
            raise
        finally:
            if jax.process_index() == 0 and (reports := run.reports()):
                try:
                    draw_curves(reports, run.path / "curves.png", Path(name).stem)
                except OSError as error:  # it must not hide why the run stopped
                    warnings.warn(f"Could not draw the curves: {error}", stacklevel=1)
    display.say(f"Finished in {time.monotonic() - started:.0f} s. The run is in {run.path}")


def _image_format(recipe: Recipe) -> dict[str, Any] | None:
    """Later pictures must be resized as those in training really were."""
    if recipe.images is None:
        return None
    fields = dataclasses.asdict(recipe.images)
    if isinstance(recipe.batches, Batches) and isinstance(recipe.batches.source, ImageSource):
        fields |= recipe.batches.source.resizing._asdict()
    return fields


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:
        return None
