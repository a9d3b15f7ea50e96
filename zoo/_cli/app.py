"""The commands."""

import os
import sys
import traceback

import click
import jax

from zoo._base import as_named, printable
from zoo._cli.analysis import explain, plan
from zoo._cli.devices import describe_devices, versions
from zoo._cli.embedding import embed
from zoo._cli.errors import message_for
from zoo._cli.evaluation import evaluate
from zoo._cli.generation import chat, generate
from zoo._cli.process import set_up_process
from zoo._cli.recipes import Chosen, RecipeCommand, cpu_option, start_devices
from zoo._cli.selftest import selftest
from zoo._cli.train import run_recipe
from zoo._cli.trained import export, predict
from zoo._runs import import_file
from zoo.models import families
from zoo.testing import check_recipe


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
    type=click.Path(file_okay=False),
    help="The run directory or gs:// URL, to start or resume.  [default: a new one under runs/]",
)
@click.option("--profile", is_flag=True, help="Write a trace of the first steps into the run.")
def train(chosen: Chosen, out: str | None, profile: bool = False) -> None:
    """Train a recipe, on the accelerators found or else on virtual CPU devices."""
    run_recipe(chosen, out, profile)


@zoo.command(cls=RecipeCommand, devices=8)
def check(chosen: Chosen) -> None:
    """Compare a recipe's training with one device's, on --mesh or on every mesh that fits."""
    recipe, mesh = chosen.on_mesh() if chosen.asked_mesh else (chosen.recipe, None)
    click.echo(f"Largest differences from one device, on {describe_devices(jax.device_count())}")
    click.echo(
        "One device runs the reference kernels. Each mesh runs its own, and an accelerator's."
    )
    try:
        for line in check_recipe(recipe, mesh):
            click.echo(line)
    except AssertionError as error:
        click.echo(printable(f"FAILED: {error}"), err=True)
        sys.exit(1)


@zoo.command()
def models() -> None:
    """List the families, with each Hugging Face model type and a checkpoint of it."""
    rows = [("family", "kind", "model type", "example")] + [
        (family.model.__name__, family.kind, name, family.checkpoints.get(name, ""))
        for family in families()
        for name in (*family.model_types, *family.wrapped_in)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


@zoo.command()
@cpu_option
def devices(cpu_devices: int | None) -> None:
    """List versions, the backend and its devices."""
    start_devices(None, cpu_devices)
    for name, value in {**versions(), "backend": jax.default_backend()}.items():
        click.echo(f"{name:<9} {value}")
    for device in jax.devices():
        click.echo(f"device {device.id:<2} {device.device_kind} on host {device.process_index}")


for command in (chat, embed, evaluate, explain, export, generate, plan, predict, selftest):
    zoo.add_command(command)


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
            click.echo(printable(traceback.format_exc()), err=True, nl=False)
        else:
            click.echo(printable(f"Error: {as_named(message)}"), err=True)
        if jax.distributed.is_initialized():
            # On its way out, a host would wait for the others, which may be waiting for it.
            sys.stdout.flush()
            os._exit(2 if message else 1)
        return 2 if message else 1


def main() -> None:
    set_up_process()
    sys.exit(run(sys.argv[1:]))
