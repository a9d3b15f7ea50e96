"""Running a recipe into a run directory."""

import time
from pathlib import Path

import equinox as eqx
import jax
from jax.sharding import Mesh
from rich.console import Console

from zoo._base import MALFORMED, UsageError, check_can_write_to, path_of, printable, warn
from zoo._checkpoint import best_of, locked, read_scores, steps_in
from zoo._cli.devices import check_every_host_takes_part, describe_devices
from zoo._cli.display import (
    ProgressDisplay,
    confusion_table,
    draw_curves,
    format_report,
    lasting_console,
    thinned,
)
from zoo._cli.recipes import Chosen
from zoo._runs import (
    LOSSES,
    MOST_CLASSES,
    REPORTS,
    Events,
    Recipe,
    RunDirectory,
    Start,
    new_run_directory,
    start_run,
    with_splits,
)
from zoo._sharding import arrays_in, describe, mesh_picture, on_first_host, weights_table
from zoo._train import Report, TrainState
from zoo.data import AbstractSource, Batches
from zoo.nn import dequantize


def run_recipe(chosen: Chosen, out: str | None, profile: bool) -> None:
    """Trains, or goes on training. Only the first host prints and writes logs."""
    if out is not None:
        check_can_write_to(path_of(out))
        chosen.go_on_with(RunDirectory(path_of(out)))
    recipe, mesh = chosen.on_mesh()
    check_every_host_takes_part(mesh)
    run = RunDirectory(new_run_directory(chosen.name) if out is None else path_of(out))
    name, config, total, started = chosen.name, chosen.config, _steps(recipe), time.monotonic()
    console = lasting_console(quiet=jax.process_index() != 0)
    on_first_host(lambda: run.check_usable(name, config, total))  # before anything is written
    with locked(run.path):
        on_first_host(lambda: run.check_usable(name, config, total))
        _show_inputs(console, recipe, mesh)
        inferred = chosen.inferred
        if not inferred and run.has_progress and (inferred := run.inferred_splits()):
            console.print("Applying the tensor splits that were inferred for this run")
            recipe = with_splits(recipe, inferred)
        extended = run.is_extended_by(config, total)
        unextended = run.record() if extended else None
        start = start_run(run, name, config, recipe, mesh, inferred)
        _show_model(console, recipe, start)
        size = recipe.batches.batch_size if isinstance(recipe.batches, Batches) else None
        first = run.newest_step
        events = Events(run.path / "tensorboard", first, total, size, recipe.learning_rate)
        display = ProgressDisplay(console, total)
        if first:
            display.say(f"Resuming from the checkpoints in {run.path}, the newest of step {first}")
        if extended:
            display.say(_extension(recipe, events, first, total))
        try:
            with display, events.recording(profile):
                _fit(run, start.recipe, start, display, events)
        except (KeyboardInterrupt, SystemExit):
            flag = f" with --out {run.path}" if out is None else ""
            saved = run.newest_step
            display.say(f"Stopped, and saved at step {saved}. To go on, repeat the command{flag}")
            raise
        except UsageError:
            if unextended and run.newest_step == first and jax.process_index() == 0:
                run.write_record(unextended)  # so that its own flags still resume it
            raise
        finally:
            _draw(run, Path(name).stem)
    _show_results(display, run, recipe)
    if profile:
        display.say(
            f"The trace of the first steps is in {run.path / 'tensorboard/plugins/profile'}"
        )
    display.say(f"Finished in {time.monotonic() - started:.0f} s. The run is in {run.path}")


def _fit(
    run: RunDirectory, recipe: Recipe, start: Start, display: ProgressDisplay, events: Events
) -> None:
    begun: set[str] = set()
    losses: list[tuple[int, float]] = []  # since the last report

    def write(file: str, reports: list[Report]) -> None:
        run.log(reports, file not in begun, file)
        begun.add(file)

    def note(step: int, metrics: dict[str, float]) -> None:
        losses.append((step, metrics["loss"]))
        events.on_step(step, metrics)

    def log(_: TrainState, report: Report) -> None:
        on_first_host(lambda: write(REPORTS, [report]))
        if losses:
            on_first_host(lambda: write(LOSSES, thinned(losses)))
        losses.clear()
        events.on_report(report)
        display.say(format_report(report))

    if recipe.pretrained is not None and recipe.eval_batches is not None and not run.has_progress:
        before = start.trainer.evaluate(start.state, recipe.eval_batches)
        log(start.state, {"step": 0} | {f"eval_{name}": x for name, x in before.items()})
    start.trainer.fit(
        start.state,
        recipe.batches,
        recipe.steps,
        recipe.eval_batches,
        run.checkpoints,
        [log, *recipe.callbacks],
        eval_every=recipe.eval_every,
        checkpoint_every=recipe.checkpoint_every,
        checkpoint_seconds=recipe.checkpoint_seconds,
        progress=display.advance,
        on_step=note,
        score=recipe.score or (None if recipe.eval_batches is None else start.task.score),
    )


def _show_inputs(console: Console, recipe: Recipe, mesh: Mesh) -> None:
    console.print(f"Mesh {describe(mesh)} on {describe_devices(mesh.size)}", mesh_picture(mesh))
    for use, batches in (("Training", recipe.batches), ("Evaluating", recipe.eval_batches)):
        source = batches.source if isinstance(batches, Batches) else None
        if isinstance(source, AbstractSource) and type(source).__str__ is not object.__str__:
            console.print(printable(f"{use} on {source}"), soft_wrap=True)


def _show_model(console: Console, recipe: Recipe, start: Start) -> None:
    if summary := start.task.summary():
        console.print(summary, soft_wrap=True)
    table = weights_table(start.state.model)
    if start.trainer.mesh.size == 1:  # nothing is split, so every row would say the same
        console.print(f"Weights: {table.caption}")
    else:
        console.print(table)
    if recipe.trainable is not None:
        params, _ = start.trainer._step.partition(start.state.model)
        floats = eqx.filter_eval_shape(dequantize, start.state.model)
        trained, total = (sum(x.size for x in arrays_in(part)) for part in (params, floats))
        console.print(f"Training {trained:,} of {total:,} parameters")


def _extension(recipe: Recipe, events: Events, first: int, total: int | None) -> str:
    said = (
        f"Extending the run to {total} steps. It goes on from step {first} with the schedule of a "
        "run that long, so it will differ from one that was as long from the start."
    )
    if recipe.learning_rate is None:
        return said
    return f"{said} The learning rate goes on at {events.learning_rate(first + 1):.3g}."


def _show_results(display: ProgressDisplay, run: RunDirectory, recipe: Recipe) -> None:
    if jax.process_index() != 0 or not (reports := run.reports()):
        return
    if (
        isinstance(counts := reports[-1].get("eval_confusion"), list)
        and len(counts) <= MOST_CLASSES
    ):
        display.console.print(confusion_table(counts, recipe.classes))
    elif counts or "eval_confusion_cells" in reports[-1]:
        display.say("The confusion matrix is too wide to show. It is in metrics.jsonl.")
    best = best_of(steps_in(run.checkpoints), read_scores(run.checkpoints))
    if best not in (None, run.newest_step):
        display.say(f"The checkpoint of step {best} evaluated best. --best chooses it.")


def _draw(run: RunDirectory, title: str) -> None:
    if jax.process_index() == 0 and (reports := run.reports()):
        try:
            (run.path / "curves.png").write_bytes(draw_curves(reports, run.reports(LOSSES), title))
        except (OSError, *MALFORMED) as error:  # it must not hide why the run stopped
            warn(f"Could not draw the curves: {error}", stacklevel=1)


def _steps(recipe: Recipe) -> int | None:
    try:
        return recipe.steps or len(recipe.batches)  # type: ignore[arg-type]
    except TypeError:
        return None
