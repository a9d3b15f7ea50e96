"""The command that evaluates a model, or compares two."""

import json
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

from zoo._base import absolute, printable
from zoo._cli.display import confusion_table
from zoo._cli.trained import flags_for, load_trained, loading_options
from zoo._runs import MOST_CLASSES, enclosing_run
from zoo._train import Report

_SHARES = ("accuracy", "f1", "precision", "recall", "word_error_rate")


@click.command("eval")
@click.argument("model")
@click.argument("other", required=False)
@click.option("--data", required=True, help="A file or folder, as a recipe for that task takes it.")
@click.option("--json", "as_json", is_flag=True, help="Print an object; for two models, a list.")
@click.option("--batch-size", type=click.IntRange(min=1), default=8)
@click.option("--length", type=click.IntRange(min=1), help="Tokens in an example.")
@click.option("--text-column", metavar="NAME")
@click.option("--pair-column", metavar="NAME")
@click.option("--label-column", metavar="NAME")
@click.option("--labels", metavar="A,B", help="The tags in order, for data that has their numbers.")
@click.option("--messages-column", metavar="NAME")
@click.option("--prompt-column", metavar="NAME")
@click.option("--completion-column", metavar="NAME")
@click.option("--skip", multiple=True, metavar="NAME", help="A column to leave unread.")
@click.option("--language", metavar="CODE", help="Of speech.  [default: the checkpoint's]")
@loading_options
def evaluate(
    model: str, other: str | None, data: str, as_json: bool, batch_size: int, **options: Any
) -> None:
    """Measure MODEL on your data, and any OTHER beside it.

    Each is a run, or a Hugging Face checkpoint or adapter by name or folder. Of data with splits,
    the validation split is taken, or else the test split.
    """
    names = [model] if other is None else [model, other]
    has_run = any(enclosing_run(absolute(name)) for name in names)
    reports = []
    for name in names:
        is_for_the_other = has_run and enclosing_run(absolute(name)) is None
        own = options | ({"best": False} if is_for_the_other else {})
        reports.append({"model": name} | _report(name, data, batch_size, own))
    if as_json:
        click.echo(json.dumps(reports[0] if other is None else reports))
    else:
        _show(reports)


def with_a_bar(batches: Any) -> Any:
    errors = Console(stderr=True)
    return track(batches, "working", console=errors, transient=True, disable=not errors.is_terminal)


def _report(name: str, data: str, batch_size: int, options: dict[str, Any]) -> Report:
    trained = load_trained(name, options)
    given = flags_for(trained.task.evaluate, options, trained)
    return trained.task.evaluate(trained.loaded, data, with_a_bar, batch_size, **given)


def _shown(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else f"{value:,}"
    return f"{value:.2%}" if name.startswith(_SHARES) else f"{value:.4f}"


def _show(reports: list[Report]) -> None:
    console = Console(highlight=False, markup=False)
    heads = (Column(Text(printable(x["model"])), justify="right", overflow="fold") for x in reports)
    table = Table("", *heads, box=box.SIMPLE_HEAD)
    names = (name for x in reports for name in x if isinstance(x[name], int | float))
    for name in dict.fromkeys(names):
        table.add_row(name.replace("_", " "), *(_shown(name, x.get(name)) for x in reports))
    console.print(table)
    for report in reports:
        if len(counts := report.get("confusion", ())) > MOST_CLASSES:
            console.print("The confusion matrix is too wide to show. --json has it.")
        elif counts:
            console.print(printable(report["model"]), confusion_table(counts, report["classes"]))
