"""The command that writes texts' vectors."""

import io
from typing import Any

import click
import numpy as np

from zoo._base import UsageError, path_of, printable, write_whole
from zoo._cli.evaluation import with_a_bar
from zoo._cli.trained import load_trained, loading_options


@click.command()
@click.argument("model")
@click.argument("files", nargs=-1, required=True)
@click.option("--out", required=True, metavar="FILE.npy", help="A new file, for np.load.")
@click.option("--text-column", default="text", metavar="NAME", help="Of a table.")
@click.option(
    "--prompt-name", metavar="NAME", help="One of the model's, such as query or document."
)
@click.option("--prompt", metavar="TEXT", help="What precedes each text.  [default: the model's]")
@click.option(
    "--batch-size", type=click.IntRange(min=1), default=32, help="In rows, which short texts share."
)
@loading_options
def embed(
    model: str,
    files: tuple[str, ...],
    out: str,
    text_column: str,
    prompt_name: str | None,
    prompt: str | None,
    batch_size: int,
    **options: Any,
) -> None:
    """Write a vector for each line of a text file, or each row of a table, in order.

    MODEL is a run, or a checkpoint by name or folder. Its pooling, normalising, prompts and length
    are those of sentence-transformers.
    """
    if prompt is not None and prompt_name is not None:
        raise UsageError("Give --prompt or --prompt-name, not both.")
    if (path := path_of(out)).exists():
        raise UsageError(f"{out} exists, and nothing is overwritten. Choose another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    trained = load_trained(model, options)
    task = trained.embedder
    prompt = task.format.prompt(prompt_name) if prompt is None else prompt
    vectors = task.embed(trained.loaded, files, text_column, prompt, with_a_bar, batch_size)
    np.save(contents := io.BytesIO(), vectors)
    write_whole(path, contents.getvalue())
    click.echo(printable(f"Wrote {out}: {len(vectors):,} vectors of {vectors.shape[1]} numbers"))
