"""The commands."""

import csv
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import click
import jax

from zoo._cli.analysis import explain, plan
from zoo._cli.devices import describe_devices, versions
from zoo._cli.errors import message_for
from zoo._cli.process import set_up_process
from zoo._cli.recipes import Chosen, RecipeCommand, cpu_option, mesh_option, start_devices
from zoo._cli.spreadsheet import as_text
from zoo._cli.train import run_recipe
from zoo._errors import plural
from zoo._runs.export import export_run
from zoo._runs.predict import predict as predictions
from zoo._runs.recipe import abstract_model, import_file
from zoo._runs.trained import Trained
from zoo._runs.transcribe import transcribe
from zoo._sharding.mesh import mesh_from, parse_sizes
from zoo.models._registry import families
from zoo.testing._equivalence import every_mesh
from zoo.testing._recipe import check_recipe


@click.group(context_settings={"max_content_width": 100, "show_default": True})
@click.version_option(package_name="shardzoo")
@click.option(
    "--import",
    "files",
    multiple=True,
    metavar="FILE.py",
    help="Run this first, so that it can register a family of your own.",
)
def zoo(files: tuple[str, ...]) -> None:
    """Write a model once, run it on any mesh, and see that it is right."""
    for file in files:
        if import_file(file) is None:
            raise click.BadParameter(f"{file} is no existing .py file.", param_hint="--import")


@zoo.command(cls=RecipeCommand, hosts=True)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The run directory, to start or resume.  [default: a new one under runs/]",
)
def train(chosen: Chosen, out: Path | None) -> None:
    """Train a recipe, on the accelerators found or else on virtual CPU devices."""
    recipe, mesh = chosen.on_mesh()
    run_recipe(chosen.name, chosen.config, recipe, mesh, out, chosen.inferred)


@zoo.command(cls=RecipeCommand, devices=8)
def check(chosen: Chosen) -> None:
    """Compare a recipe's training with one device's, on --mesh or on every mesh that fits."""
    if chosen.asked_mesh:
        recipe, mesh = chosen.on_mesh()
        meshes = [mesh]
    else:
        recipe, meshes = chosen.recipe, every_mesh(abstract_model(chosen.recipe)[0])
    click.echo(f"Largest differences from one device, on {describe_devices(jax.device_count())}")
    click.echo(
        "One device runs the reference kernels. Each mesh runs its own, and an accelerator's."
    )
    try:
        for line in check_recipe(recipe, meshes):
            click.echo(line)
    except AssertionError as error:
        click.echo(f"FAILED: {error}", err=True)
        sys.exit(1)
    click.echo(f"Passed on {plural(len(meshes), 'mesh', 'es')}.")


@zoo.command()
@click.argument("checkpoint")
@click.argument("prompt")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=32)
@click.option("--temperature", type=click.FloatRange(min=0), default=0.0, help="0 is greedy.")
@click.option("--top-k", type=click.IntRange(min=1))
@click.option("--top-p", type=click.FloatRange(0, 1, min_open=True))
@click.option("--seed", type=int, default=0)
@click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), default="float32")
@mesh_option
@cpu_option
def generate(
    checkpoint: str, prompt: str, dtype: str, mesh: str | None, cpu_devices: int | None, **how: Any
) -> None:
    """Continue or answer PROMPT with a text run, or a Hugging Face checkpoint by name or folder."""
    trained = _trained(checkpoint, mesh, cpu_devices, dtype)
    trained.complete(prompt, lambda text: click.echo(text, nl=False), **how)
    click.echo()


@zoo.command()
@click.argument("checkpoint")
@click.argument("inputs", nargs=-1, required=True)
@click.option(
    "--raw", is_flag=True, help="Do not put ' before cells that a spreadsheet would alter."
)
@click.option("--language", metavar="CODE", help="Of speech, such as en.  [default: detected]")
@mesh_option
@cpu_option
def predict(
    checkpoint: str,
    inputs: tuple[str, ...],
    raw: bool,
    language: str | None,
    mesh: str | None,
    cpu_devices: int | None,
) -> None:
    """Classify images, folders or TFRecords, or write down WAV files, as CSV.

    CHECKPOINT is a run, or a Hugging Face checkpoint by name or folder.
    """
    trained = _trained(checkpoint, mesh, cpu_devices)
    writer, protect = csv.writer(sys.stdout, lineterminator="\n"), str if raw else as_text
    if trained.kind == "speech":
        stretches = transcribe(trained, inputs, language)
        writer.writerow(["id", "second", "text"])
        writer.writerows([protect(name), second, protect(text)] for name, second, text in stretches)
        return
    if language is not None:
        raise click.UsageError(f"--language is for speech, which {checkpoint} does not take.")
    rows = predictions(trained, inputs)
    writer.writerow(["id", "label", "probability"])
    for name, label, probability in rows:
        writer.writerow([protect(name), protect(label), f"{probability:.4f}"])


@zoo.command()
def models() -> None:
    """List the families, with each Hugging Face model type and a checkpoint of it."""
    rows = [("family", "kind", "model type", "example")] + [
        (family.model.__name__, family.kind, name, family.checkpoints.get(name, ""))
        for family in families()
        for name in family.model_types
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


@zoo.command()
@click.argument("run")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def export(run: str, directory: Path) -> None:
    """Write a run's model in Hugging Face's format, with any adapters merged."""
    export_run(_trained(run, None, None), directory)
    click.echo(f"Wrote {directory}")


def _trained(source: str, mesh: str | None, cpu_devices: int | None, dtype: Any = None) -> Trained:
    start_devices(mesh, cpu_devices)
    return Trained(source, mesh_from(parse_sizes(mesh or "data=1")), dtype)


@zoo.command()
@cpu_option
def devices(cpu_devices: int | None) -> None:
    """List versions, the backend and its devices."""
    start_devices(None, cpu_devices)
    for name, value in {**versions(), "backend": jax.default_backend()}.items():
        click.echo(f"{name:<9} {value}")
    for device in jax.devices():
        click.echo(f"device {device.id:<2} {device.device_kind} on host {device.process_index}")


zoo.add_command(explain)
zoo.add_command(plan)


def run(arguments: list[str]) -> int:
    """Runs a command, and gives its exit code. A user's mistake prints one message."""
    try:
        return zoo(arguments, prog_name="zoo", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return 2
    except click.Abort:  # Ctrl-C
        return 130
    except Exception as error:
        message = message_for(error, arguments)
        if message is None or os.environ.get("ZOO_TRACEBACK"):
            traceback.print_exc()
        else:
            click.echo(f"Error: {message}", err=True)
        if jax.distributed.is_initialized():
            # On its way out, a host would wait for the others, which may be waiting for it.
            sys.stdout.flush()
            os._exit(2 if message else 1)
        return 2 if message else 1


def main() -> None:
    set_up_process()
    sys.exit(run(sys.argv[1:]))
