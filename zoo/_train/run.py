"""Running a recipe into a run directory."""

import dataclasses
import json
import time
from collections.abc import Sized
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from rich.console import Console

from zoo._errors import UsageError
from zoo._sharding.mesh import describe
from zoo._sharding.show import mesh_picture, weights_table
from zoo._train.devices import describe_devices
from zoo._train.display import ProgressDisplay, draw_curves, format_report
from zoo._train.fit import Report
from zoo._train.recipe import Recipe, keys_for, model_for, trainer_for
from zoo._train.state import TrainState

RUN_FORMAT = 1


def run_recipe(name: str, config: Any, recipe: Recipe, mesh: Mesh, out: Path | None) -> None:
    console, started = Console(highlight=False, markup=False), time.monotonic()
    out = out or Path("runs") / f"{Path(name).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    if out.exists() and any(out.iterdir()):
        raise UsageError(f"{out} is not empty, and nothing is overwritten. Choose another --out.")
    console.print(f"Mesh {describe(mesh)} on {describe_devices(mesh.size)}", mesh_picture(mesh))
    trainer = trainer_for(recipe, mesh)
    model, model_state = model_for(recipe, mesh)
    state = trainer.init(model, key=keys_for(recipe)[1], model_state=model_state)
    del model
    console.print(weights_table(state.model))
    out.mkdir(parents=True, exist_ok=True)
    record = {"format": RUN_FORMAT, "recipe": name, "config": dataclasses.asdict(config)}
    (out / "run.json").write_text(json.dumps(record, indent=2, default=str) + "\n")
    reports: list[Report] = []
    total = recipe.steps or (len(recipe.batches) if isinstance(recipe.batches, Sized) else None)

    def log(_: TrainState, report: Report) -> None:
        reports.append(report)
        with (out / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(report) + "\n")
        display.say(format_report(report))

    try:
        with ProgressDisplay(console, total) as display:
            trainer.fit(
                state,
                recipe.batches,
                recipe.steps,
                recipe.eval_batches,
                callbacks=[log],
                eval_every=recipe.eval_every,
                progress=display.advance,
            )
    finally:
        if reports:
            draw_curves(reports, out / "curves.png", Path(name).stem)
    display.say(f"Finished in {time.monotonic() - started:.0f} s. Metrics and curves are in {out}")
