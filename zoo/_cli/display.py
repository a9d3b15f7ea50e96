"""What a run shows: progress, reports and curves."""

import time
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from zoo._train.fit import Report

_LINE_EVERY = 10.0  # seconds, when not on a terminal


def format_report(report: Report) -> str:
    parts = [
        f"{name} {value:.2%}" if name.endswith("accuracy") else f"{name} {value:.4f}"
        for name, value in report.items()
        if name != "step"
    ]
    return "  ".join([f"step {report['step']}", *parts])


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
        self.console.print(line, markup=False, highlight=False, soft_wrap=True)
        self.printed = time.monotonic()


def draw_curves(reports: list[Report], path: Path, title: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    found = (key.partition("_")[2] for key in reports[-1] if key != "step")
    names = list(dict.fromkeys(["loss", *found]))
    figure = Figure(figsize=(4.8 * len(names), 3.6), layout="constrained")
    figure.suptitle(title)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for phase in ("train", "eval"):
            points = [(r["step"], r[key]) for r in reports if (key := f"{phase}_{name}") in r]
            if points:
                axes.plot(*zip(*points, strict=True), marker=".", label=phase)
        axes.set(xlabel="step", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)
