"""The commands `explain` and `plan`."""

import json
import re
from collections.abc import Callable
from typing import Any

import click
from rich.console import Console

from zoo._analysis import explain as explain_step
from zoo._analysis import gpu_devices, tpu_devices
from zoo._base import path_of
from zoo._cli.recipes import Chosen, RecipeCommand
from zoo._runs import abstract_step


def _bytes(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(I?)B?", text.upper())):
        raise click.BadParameter("write it as 16GiB, 500MB or a number of bytes.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def _devices(topology: str | None) -> list[Any] | None:
    if topology is None:
        return None
    return tpu_devices(topology) if re.match(r"v\d", topology) else gpu_devices(topology)


def _options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables."),
        click.option("--infer", is_flag=True, help="Infer tensor splits, if the model has none."),
        click.option("--memory-limit", callback=_bytes, help="Per device, such as 16GiB."),
        click.option(
            "--topology", help="Compile for devices that are not here: v5e:4x4, h100:2x8."
        ),
    ):
        command = option(command)
    return command


def _print(result: Any, as_json: bool) -> None:
    if as_json:
        listed = isinstance(result, list)
        click.echo(
            json.dumps([r.to_dict() for r in result] if listed else result.to_dict(), indent=2)
        )
    else:
        console = Console()
        console.print(result, crop=False) if console.is_terminal else click.echo(result)


@click.command(cls=RecipeCommand)
@_options
@click.option("--hlo", type=click.Path(dir_okay=False), help="Write the HLO here.")
def explain(
    chosen: Chosen,
    topology: str | None,
    memory_limit: int | None,
    as_json: bool,
    hlo: str | None,
    infer: bool = False,
) -> None:
    """Compile a recipe's step, and show what it holds, moves and computes.

    A Hugging Face model, by name or folder, can stand in for the recipe.
    """
    devices = _devices(topology)
    report = explain_step(
        **abstract_step(*chosen.on_mesh(devices, memory_limit, to_run=False)),
        memory_limit=memory_limit,
        infer=infer,
    )
    if hlo is not None:
        path_of(hlo).write_text(report.hlo)
    _print(report, as_json)


@click.command(cls=RecipeCommand, devices=8)
@_options
@click.option("--top", type=click.IntRange(min=1), help="The most meshes to list.")
def plan(
    chosen: Chosen,
    topology: str | None,
    memory_limit: int | None,
    as_json: bool,
    top: int | None,
    infer: bool = False,
) -> None:
    """Rank the meshes for a recipe by estimated step time.

    A Hugging Face model, by name or folder, can stand in for the recipe.
    """
    if chosen.asked_mesh not in (None, "auto"):
        raise click.UsageError("plan chooses the mesh. Give --topology or --cpu-devices instead.")
    devices = _devices(topology)
    if not as_json:
        click.echo("Compiling the most promising meshes, which can take minutes.", err=True)
    _print(chosen.plan(devices, memory_limit, top=top, infer=infer), as_json)
