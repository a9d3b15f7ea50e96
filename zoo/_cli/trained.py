"""The commands that use a trained model."""

import csv
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from zoo._base import UsageError, printable, takes
from zoo._cli.recipes import cpu_option, mesh_option, start_devices, trust_option
from zoo._cli.spreadsheet import as_text
from zoo._runs import Trained, export_run
from zoo._sharding import mesh_from, parse_sizes

best_option = click.option(
    "--best", is_flag=True, help="Take a run's checkpoint that evaluated best, not its newest."
)
special_option = click.option(
    "--read-special-tokens",
    is_flag=True,
    help="Read a special token that a text spells, such as <extra_id_0>, as that token.",
)


def sampling_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option(
            "--temperature", type=click.FloatRange(min=0), default=0.0, help="0 is greedy."
        ),
        click.option("--top-k", type=click.IntRange(min=1)),
        click.option("--top-p", type=click.FloatRange(0, 1, min_open=True)),
        click.option("--seed", type=int, default=0),
        click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), default="float32"),
        special_option,
        best_option,
        trust_option,
        mesh_option,
        cpu_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _trained(source: str, options: dict[str, Any]) -> Trained:
    """Takes the options that say how to load it out of `options`."""
    mesh = options.pop("mesh", None)
    start_devices(mesh, options.pop("cpu_devices", None))
    names = options.keys() & {"dtype", "best", "trust_code", "read_special_tokens"}
    loading = {name: options.pop(name) for name in names}
    return Trained(source, mesh_from(parse_sizes(mesh or "data=1")), **loading)


def _write(text: str) -> None:
    click.echo(printable(text), nl=False)


@click.command()
@click.argument("checkpoint")
@click.argument("prompt")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=32)
@sampling_options
def generate(checkpoint: str, prompt: str, **options: Any) -> None:
    """Continue or answer PROMPT with a text run, or a Hugging Face checkpoint by name or folder."""
    trained = _trained(checkpoint, options)
    trained.task.generate(trained.loaded, prompt, _write, **options)
    click.echo()


@click.command()
@click.argument("checkpoint")
@click.argument("message", required=False)
@click.option("--system", metavar="TEXT", help="What the model is told before the conversation.")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=256)
@sampling_options
def chat(checkpoint: str, message: str | None, **options: Any) -> None:
    """Answer MESSAGE; or without one, talk until the input ends, one message a line.

    CHECKPOINT is a run, or a Hugging Face checkpoint or adapter by name or folder.
    """
    trained = _trained(checkpoint, options)
    conversation = trained.task.conversation(trained.loaded, **options)

    def notify(text: str) -> None:
        click.echo(f"({text})", err=True)

    if message is not None:
        conversation.answer(message, _write, notify)
        return
    for line in _typed_lines():
        try:
            conversation.answer(line, _write, notify)
        except UsageError as error:
            if not sys.stdin.isatty():
                raise
            notify(str(error))


def _typed_lines() -> Iterator[str]:
    prompt = "> " if sys.stdin.isatty() else ""
    if prompt:
        click.echo("Type a message. Ctrl-D ends the conversation.")
    try:
        while True:
            if line := input(prompt).strip():
                yield line
    except EOFError:
        return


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
    """Label images or the texts of a table, or write down WAV files, as CSV.

    CHECKPOINT is a run, or a Hugging Face checkpoint or adapter by name or folder.
    """
    trained = _trained(checkpoint, options)
    task, given = trained.task, {name: x for name, x in options.items() if x is not None}
    if unused := [name for name in given if not takes(task.predict, name)]:
        flag = unused[0].replace("_", "-")
        raise click.UsageError(f"{checkpoint} {task.does}, so --{flag} is not for it.")
    header, lines = task.predict(trained.loaded, inputs, **given)

    def shown(cell: Any, column: str) -> Any:
        if not isinstance(cell, str):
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
@best_option
@trust_option
def export(run: str, directory: str, adapter: bool, dtype: str | None, **loading: Any) -> None:
    """Write a run's model in Hugging Face's format, with any adapters merged."""
    what = export_run(_trained(run, loading), directory, dtype, adapter)
    click.echo(printable(f"Wrote {directory}: {what}"))
