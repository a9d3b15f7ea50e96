"""The commands that generate text."""

import itertools
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click
import jax

from zoo import data
from zoo._base import UsageError, parse_json, printable, readable, text_lines
from zoo._cli.trained import load_trained, loading_options
from zoo.models import GENERATION_SETTINGS

_OPTIONS = [
    click.option("--max-new-tokens", type=click.IntRange(min=1)),
    click.option("--min-new-tokens", type=click.IntRange(min=0)),
    click.option("--stop", "stop_strings", multiple=True, metavar="TEXT", help="End before it."),
    click.option("--num-beams", type=click.IntRange(min=1)),
    click.option("--length-penalty", type=float),
    click.option("--repetition-penalty", type=click.FloatRange(min=0, min_open=True)),
    click.option("--no-repeat-ngram-size", type=click.IntRange(min=0)),
    click.option(
        "--sample", is_flag=True, help="With the checkpoint's settings, or the next four."
    ),
    click.option("--temperature", type=click.FloatRange(min=0), help="0 is greedy."),
    click.option("--top-k", type=click.IntRange(min=1)),
    click.option("--top-p", type=click.FloatRange(0, 1, min_open=True)),
    click.option("--min-p", type=click.FloatRange(0, 1)),
    click.option("--seed", type=int, default=0),
    click.option(
        "--set",
        "others",
        multiple=True,
        metavar="NAME=JSON",
        help="Any other setting of generation_config.json. null switches one off.",
    ),
]


def generation_options(command: Callable[..., Any]) -> Callable[..., Any]:
    command = loading_options(command)
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _settings(seed: int, sample: bool, others: tuple[str, ...], **flags: Any) -> dict[str, Any]:
    """For `zoo.generate`. What no flag gives is left to the checkpoint."""
    settings = {name: value for name, value in flags.items() if value not in (None, ())}
    for name, _, text in (each.partition("=") for each in others):
        try:
            value = parse_json(text)
        except ValueError:
            value = text
        settings[name] = GENERATION_SETTINGS.get(name) if value is None else value
    return settings | {"key": jax.random.key(seed)} | ({"do_sample": True} if sample else {})


def _write(text: str) -> None:
    click.echo(printable(text), nl=False)


def _prompts_in(file: str) -> Iterator[str]:
    """One a line; or one a row, in the column prompt or text."""
    if file == "-" or not data.is_table(file):
        lines = sys.stdin if file == "-" else text_lines(readable(file))
        yield from (line.rstrip("\r\n").lstrip("\ufeff") for line in lines if line.strip())
        return
    for row in data.rows(file, ["prompt", "text"]):
        if not isinstance(prompt := row.get("prompt", row.get("text")), str):
            raise UsageError(f"{row.place} has no text under 'prompt' or 'text'. Rename a column.")
        yield prompt


@click.command()
@click.argument("checkpoint")
@click.argument("prompt", required=False)
@click.option("--file", metavar="FILE", help="Of prompts: one a line, or a table. - is the input.")
@click.option("--batch-size", type=click.IntRange(min=1), default=8)
@generation_options
def generate(
    checkpoint: str, prompt: str | None, file: str | None, batch_size: int, **options: Any
) -> None:
    """Continue or answer PROMPT with a text run, or a Hugging Face checkpoint by name or folder.

    The settings are the checkpoint's, but for sampling, unless flags give others. Prompts from
    --file, or from a pipe, each give a line of JSON.
    """
    if prompt == "-" or (prompt is None and file is None and not sys.stdin.isatty()):
        prompt, file = None, file or "-"
    if (prompt is None) == (file is None):
        raise click.UsageError("Give either a PROMPT or --file.")
    trained = load_trained(checkpoint, options)
    settings = _settings(**options)
    if prompt is not None:
        trained.task.generate(trained.loaded, prompt, _write, **settings)
        click.echo()
        return
    prompts, key = _prompts_in(str(file)), settings.pop("key")
    for number in itertools.count():
        if not (batch := list(itertools.islice(prompts, batch_size))):
            if not number:
                raise UsageError("There is no prompt. Give one, or a file with one a line.")
            return
        own_key = jax.random.fold_in(key, number)
        found = trained.task.complete(trained.loaded, batch, key=own_key, **settings)
        for text, completion in zip(batch, found, strict=True):
            line = json.dumps({"prompt": text, "completion": completion}, ensure_ascii=False)
            click.echo(line if printable(line) == line else json.dumps(json.loads(line)))


@click.command()
@click.argument("checkpoint")
@click.argument("message", required=False)
@click.option("--system", metavar="TEXT", help="What the model is told before the conversation.")
@generation_options
def chat(checkpoint: str, message: str | None, system: str | None, **options: Any) -> None:
    """Answer MESSAGE; or without one, talk until the input ends, one message a line.

    CHECKPOINT is a run, or a Hugging Face checkpoint or adapter by name or folder.
    """
    trained = load_trained(checkpoint, options)
    conversation = trained.task.conversation(trained.loaded, system=system, **_settings(**options))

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
