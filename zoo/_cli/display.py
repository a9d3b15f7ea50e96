"""What a run shows: progress, reports and curves."""

import io
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from rich import box
from rich.console import Console, RenderableType
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from zoo._base import printable
from zoo._train import Report

_LINE_EVERY = 10.0  # seconds, when not on a terminal
_POINTS = 50  # of the curve between two reports


def _numbers(report: Report) -> dict[str, float]:
    return {name: x for name, x in report.items() if name != "step" and not isinstance(x, list)}


def confusion_table(counts: list[list[int]], classes: Sequence[str] | None) -> RenderableType:
    """Columns are headed by the classes' numbers, since their names may be long."""
    table = Table(
        Column("right class"), title="Chosen class", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1)
    )
    for i in range(len(counts)):
        table.add_column(str(i), justify="right")
    for i, row in enumerate(counts):
        table.add_row(Text(printable(f"{i} {classes[i]}") if classes else str(i)), *map(str, row))
    return table


def format_report(report: Report) -> str:
    parts = [
        f"{name} {value:.2%}" if name.endswith("accuracy") else f"{name} {value:.4f}"
        for name, value in _numbers(report).items()
    ]
    return "  ".join([f"step {report['step']}", *parts])


class _LastingOutput:
    """Standard output. Once its terminal or pipe has closed, what is written goes nowhere."""

    def __init__(self) -> None:
        self._file = sys.stdout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, text: str) -> int:
        try:
            self._file.write(text)
            self._file.flush()
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._file.fileno())
        return len(text)


def lasting_console(quiet: bool) -> Console:
    """One whose printing cannot end a run before it has saved."""
    output: Any = _LastingOutput()
    return Console(file=output, highlight=False, markup=False, quiet=quiet)


class ProgressDisplay:
    """A bar on a terminal; elsewhere, a plain line now and then."""

    def __init__(self, console: Console, total: int | None):
        self.console, self.total, self.printed = console, total, time.monotonic()
        self.bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[loss]}"),
            console=console,
            disable=not console.is_terminal,
            refresh_per_second=4,
        )
        self.task = self.bar.add_task("training", total=total, loss="compiling")

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.bar.stop()

    def advance(self, step: int, loss: float) -> None:
        self.bar.update(self.task, completed=step, loss=f"loss {loss:.4f}")
        if not self.console.is_terminal and time.monotonic() - self.printed > _LINE_EVERY:
            self.say(f"step {step}{f' of {self.total}' if self.total else ''}  loss {loss:.4f}")

    def say(self, line: str) -> None:
        self.console.print(printable(line), markup=False, highlight=False, soft_wrap=True)
        self.printed = time.monotonic()


def thinned(losses: list[tuple[int, float]]) -> list[Report]:
    """The last step and the mean loss of a few stretches of steps."""
    parts = np.array_split(np.array(losses), min(len(losses), _POINTS))
    return [{"step": int(part[-1, 0]), "loss": float(part[:, 1].mean())} for part in parts]


def draw_curves(reports: list[Report], losses: list[Report], title: str) -> bytes:
    """As a PNG file."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    found = (key.partition("_")[2] for key in _numbers(reports[-1]))
    names = list(dict.fromkeys(["loss", *found]))
    figure = Figure(figsize=(4.8 * len(names), 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        curve = [(point["step"], point["loss"]) for point in losses]
        if name == "loss" and curve:
            axes.plot(*zip(*curve, strict=True), color="0.7", linewidth=1, label="steps")
        for phase, colour in (("train", "C0"), ("eval", "C1")):
            points = [(r["step"], r[key]) for r in reports if (key := f"{phase}_{name}") in r]
            if points:
                axes.plot(*zip(*points, strict=True), marker=".", color=colour, label=phase)
        axes.set_xlabel("step")
        axes.set_ylabel(name, parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
