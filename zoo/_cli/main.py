"""The commands."""

import os
import sys
import warnings
from pathlib import Path
from typing import Any

import click
import jax

from zoo._cli.errors import message_for
from zoo._cli.recipes import Chosen, RecipeCommand, cpu_option, mesh_option, start_devices
from zoo._pretrained.load import from_pretrained
from zoo._pretrained.text import complete, tokenizer_of
from zoo._sharding.mesh import mesh_from, parse_sizes
from zoo._train.devices import describe_devices, versions
from zoo._train.run import run_recipe
from zoo.testing._equivalence import every_mesh
from zoo.testing._recipe import check_recipe


@click.group(context_settings={"max_content_width": 100, "show_default": True})
@click.version_option(package_name="shardzoo")
def zoo() -> None:
    """Write a model once, run it on any mesh, and see that it is right."""


@zoo.command(cls=RecipeCommand)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The run directory.  [default: a new one under runs/]",
)
def train(chosen: Chosen, out: Path | None) -> None:
    """Train a recipe, on the accelerators found or else on virtual CPU devices."""
    run_recipe(chosen.name, chosen.config, chosen.recipe, chosen.mesh, out)


@zoo.command(cls=RecipeCommand, devices=8)
def check(chosen: Chosen) -> None:
    """Compare a recipe's training with one device's, on --mesh or on every mesh that fits."""
    meshes = [chosen.mesh] if chosen.asked_mesh else every_mesh()
    click.echo(f"Largest differences from one device, on {describe_devices(jax.device_count())}")
    try:
        for line in check_recipe(chosen.recipe, meshes):
            click.echo(line)
    except AssertionError as error:
        click.echo(f"FAILED: {error}", err=True)
        sys.exit(1)
    click.echo(f"Passed on {len(meshes)} mesh{'es' * (len(meshes) > 1)}.")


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
    """Continue PROMPT with a language model, named as on the Hugging Face hub or by its folder."""
    start_devices(mesh, cpu_devices)
    model = from_pretrained(checkpoint, mesh_from(parse_sizes(mesh or "data=1")), dtype)
    click.echo(complete(model, tokenizer_of(checkpoint), prompt, **how))


@zoo.command()
@cpu_option
def devices(cpu_devices: int | None) -> None:
    """List versions, the backend and its devices."""
    start_devices(None, cpu_devices)
    for name, value in {**versions(), "backend": jax.default_backend()}.items():
        click.echo(f"{name:<9} {value}")
    for device in jax.devices():
        click.echo(f"device {device.id:<2} {device.device_kind} on host {device.process_index}")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {message}", err=True)


def main() -> None:
    warnings.showwarning = _show_warning
    try:
        zoo(prog_name="zoo")
    except Exception as error:
        message = message_for(error, sys.argv[1:])
        if message is None or os.environ.get("ZOO_TRACEBACK"):
            raise
        click.echo(f"Error: {message}", err=True)
        sys.exit(2)
