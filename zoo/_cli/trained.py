"""The commands that use a trained model."""

import csv
import sys
from collections.abc import Callable
from typing import Any

import click

from zoo._base import printable, takes
from zoo._cli.recipes import cpu_option, mesh_option, start_devices, trust_option
from zoo._cli.spreadsheet import as_text
from zoo._runs import Trained, export_run
from zoo._sharding import mesh_from, parse_sizes

best_option = click.option(
    "--best", is_flag=True, help="Take a run's checkpoint that evaluated best, not its newest."
)
bits_option = click.option(
    "--bits", type=click.Choice([8, 4]), help="Quantise the weights, to save memory and time."
)
special_option = click.option(
    "--read-special-tokens",
    is_flag=True,
    help="Read a special token that a text spells, such as <extra_id_0>, as that token.",
)


def loading_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), default="float32"),
        bits_option,
        special_option,
        best_option,
        trust_option,
        mesh_option,
        cpu_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def load_trained(source: str, options: dict[str, Any]) -> Trained:
    """Takes the options that say how to load it out of `options`."""
    mesh = options.pop("mesh", None)
    start_devices(mesh, options.pop("cpu_devices", None))
    names = options.keys() & {"dtype", "bits", "best", "trust_code", "read_special_tokens"}
    loading = {name: options.pop(name) for name in names}
    return Trained(source, mesh_from(parse_sizes(mesh or "data=1")), **loading)


def flags_for(method: Any, options: dict[str, Any], trained: Trained) -> dict[str, Any]:
    """Those that were given, if the task's `method` takes them all."""
    given = {name: x for name, x in options.items() if x not in (None, ())}
    if unused := [name for name in given if not takes(method, name)]:
        flag = unused[0].replace("_", "-")
        raise click.UsageError(f"{trained.source} {trained.task.does}, so --{flag} is not for it.")
    return given


@click.command()
@click.argument("checkpoint")
@click.argument("inputs", nargs=-1, required=True)
@click.option("--top-k", type=click.IntRange(min=1), help="Give this many labels, a line each.")
@click.option("--text-column", metavar="NAME", help="Of a table.  [default: the run's, or text]")
@click.option("--pair-column", metavar="NAME", help="Of the second text of each pair.")
@click.option("--language", metavar="CODE", help="Of speech, such as en.  [default: detected]")
@click.option(
    "--raw",
    is_flag=True,
    help="Write cells as they are: no ' for spreadsheets, and control characters into a file.",
)
@special_option
@best_option
@trust_option
@mesh_option
@cpu_option
def predict(checkpoint: str, inputs: tuple[str, ...], raw: bool, **options: Any) -> None:
    """Label images or texts, find spans in texts, or write down sound files, as CSV.

    CHECKPOINT is a run, or a Hugging Face checkpoint or adapter by name or folder.
    """
    trained = load_trained(checkpoint, options)
    given = flags_for(trained.task.predict, options, trained)
    header, lines = trained.task.predict(trained.loaded, inputs, **given)

    def shown(cell: Any, column: str) -> Any:
        if not isinstance(cell, str):
            if isinstance(cell, int):
                return cell
            return f"{cell:.4f}" if column == "probability" else f"{cell:.7g}"
        if raw and not sys.stdout.isatty():
            return cell.encode(errors="backslashreplace").decode()
        return printable(cell if raw else as_text(cell))

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(shown, line, header) for line in lines)


@click.command()
@click.argument("run")
@click.argument("directory", type=click.Path(file_okay=False))
@click.option("--adapter", is_flag=True, help="Write only the adapters and any new head, for peft.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="Half precision loses some of what was learned.  [default: float32]",
)
@click.option("--text-only", is_flag=True, help="Leave out any towers for images and sound.")
@best_option
@trust_option
def export(
    run: str, directory: str, adapter: bool, text_only: bool, dtype: str | None, **loading: Any
) -> None:
    """Write a run, a checkpoint or an adapter in Hugging Face's format, with adapters merged."""
    what = export_run(load_trained(run, loading), directory, dtype, adapter, text_only)
    click.echo(printable(f"Wrote {directory}: {what}"))
