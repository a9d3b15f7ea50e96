"""The files of a run."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from zoo._base import (
    UsageError,
    absolute,
    changes,
    in_bucket,
    interpreting,
    is_occupied,
    parse_json,
    read_json,
    read_text,
    write_whole,
)
from zoo._checkpoint import steps_in, upgraded_record
from zoo._runs.base import Base
from zoo._runs.trust import note_as_own
from zoo._sharding import Split, on_first_host
from zoo._train import Report
from zoo.data import Tokenizer

FORMAT = 3
REPORTS, LOSSES = "metrics.jsonl", "losses.jsonl"
MOST_CLASSES = 16  # of a confusion matrix that is shown, and is logged whole
_LENGTHS = ("steps", "epochs")  # the flags that may grow
# Those that may change.
_FREE = (
    "eval_every",
    "checkpoint_every",
    "checkpoint_seconds",
    "remat",
    "split_bias",
    "split_optimizer",
)
_IF_MOVED = ' If its base has only moved, correct the name under "base" in its run.json.'
# What each field of run.json may be. An older one lacks some of them.
_FIELDS: dict[str, Any] = {
    "format": int,
    "recipe": str,
    "config": dict,
    "working_directory": str | None,
    "task": str | None,
    "classes": list | None,
    **dict.fromkeys(("model", "base", "inferred_splits", "images", "texts"), dict | None),
    **dict.fromkeys(("sound", "embeddings"), dict | None),
}


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _differs(stored: Path, text: str) -> bool:
    return stored.exists() and read_text(stored) != text


def _stem(recipe: str) -> str:
    return Path(recipe).stem.replace("_", "-")


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def is_run(self) -> bool:
        return (self.path / "run.json").is_file()

    def record(self) -> dict[str, Any]:
        path = self.path / "run.json"
        record = read_json(path)
        if isinstance(record.get("format"), int) and record["format"] > FORMAT:
            raise UsageError(f"{self.path} was written by a newer zoo. Upgrade zoo.")
        for name, kind in _FIELDS.items():
            if not isinstance(record.setdefault(name, None), kind):
                raise UsageError(f"{path} is damaged, or is not zoo's: it has no valid {name!r}.")
        return upgraded_record(record, self.path)

    def inferred_splits(self) -> dict[str, Split]:
        stored = self.record()["inferred_splits"] or {}
        with interpreting(str(self.path / "run.json")):
            return {path: Split(*x["axes"], unit=x["unit"]) for path, x in stored.items()}

    def base(self) -> Base | None:
        stored = self.record()["base"]
        with interpreting(str(self.path / "run.json")):
            return None if stored is None else Base(**stored)

    def as_it_began(self, config: Any) -> Any:
        """The config with what the run has settled, for each flag that is left at its default."""
        defaults = {field.name: field.default for field in dataclasses.fields(config)}
        settled = {
            name: value
            for name, value in self.record()["implied"].items()
            if name in defaults and getattr(config, name) == defaults[name]
        }
        return dataclasses.replace(config, **settled)

    @property
    def newest_step(self) -> int:
        return max(steps_in(self.checkpoints), default=0)

    def is_extended_by(self, config: Any, total: int | None) -> bool:
        """Whether the flags ask for more steps or epochs. `total` is the steps that they make."""
        if not self.has_progress or total is None or total <= self.newest_step:
            return False
        old, new = self.record()["config"], dataclasses.asdict(config)
        changed = [name for name in _LENGTHS if name in old and old[name] != new.get(name)]
        # None stands for a default that only the recipe knows.
        return bool(changed) and all((new.get(name) or 0) > (old[name] or 0) for name in changed)

    @property
    def has_progress(self) -> bool:
        """Whether anything here would be lost by starting afresh."""
        return self.is_run and bool(
            steps_in(self.checkpoints) or any(x["step"] for x in self.reports())
        )

    def check_usable(self, recipe: str, config: Any, total: int | None) -> None:
        """Refuses a directory that holds anything but a run of this config, or a shorter one."""
        if not self.is_run:
            if is_occupied(self.path):
                raise UsageError(
                    f"{self.path} is no run, and nothing is overwritten. Choose another --out."
                )
            return
        self.reports()  # so that damage there is named before training, and not after
        record, new = self.record(), as_json(dataclasses.asdict(config))
        # A flag that an older run did not have is as good as unchanged while it has its default.
        defaults = as_json({field.name: field.default for field in dataclasses.fields(config)})
        old = {
            **defaults,
            **as_json(record["implied"]),
            **record["config"],
            "recipe": _stem(record["recipe"]),
        }
        new["recipe"] = _stem(recipe)
        if _stem(recipe) == old["recipe"] and not self.has_progress:
            return
        if self.is_extended_by(config, total):
            old |= {name: new[name] for name in _LENGTHS if name in new}
        old |= {name: new[name] for name in _FREE if name in new}
        if self._is_base(new.get("pretrained")):
            old["pretrained"] = new["pretrained"]
        if changed := changes(old, dict(reversed(new.items()))):
            raise UsageError(
                f"{self.path} holds a run with another config: {changed}. Nothing is overwritten: "
                "use the same flags to resume, more --steps or --epochs to extend it, or another "
                "--out." + (_IF_MOVED if old.get("pretrained") != new.get("pretrained") else "")
            )
        copy = self.path / "recipe.py"
        if recipe.endswith(".py") and _differs(copy, read_text(Path(recipe))):
            raise UsageError(
                f"{recipe} has changed since {self.path} was started. To go on with the new code, "
                f"copy it over {copy}, which holds the old. Or choose another --out."
            )

    def _is_base(self, name: Any) -> bool:
        """Also by another path to it, or after it has moved and run.json was corrected."""
        base = self.base()
        return base is not None and isinstance(name, str) and str(absolute(name)) == base.name

    def start(self, record: dict[str, Any], tokenizer: Tokenizer | None) -> None:
        record, files = as_json({"format": FORMAT, **record}), {}
        if record["recipe"].endswith(".py"):
            files["recipe.py"] = read_text(Path(record["recipe"]))
        if tokenizer is not None:
            files["tokenizer.json"] = tokenizer.definition
            files["tokenizer_config.json"] = json.dumps(tokenizer.settings, indent=2)
        if not (resumed := self.has_progress):
            self.write_record(record)
        elif self.record()["classes"] != record["classes"]:
            raise self._other_data("classes")
        elif tokenizer is not None and _differs(self.path / "tokenizer.json", tokenizer.definition):
            raise self._other_data("characters or tokens")
        else:  # it may have been extended or moved
            changing = {name: record[name] for name in ("config", "recipe", "working_directory")}
            if (old := self.record()) != old | changing:
                self.write_record(old | changing)
        for name, text in files.items():
            if not resumed or not (self.path / name).exists():
                write_whole(self.path / name, text)
        if "recipe.py" in files:
            note_as_own(files["recipe.py"], record)

    def write_record(self, record: dict[str, Any]) -> None:
        stored = {name: value for name, value in record.items() if name != "implied"}
        write_whole(self.path / "run.json", json.dumps(stored, indent=2) + "\n")

    def _other_data(self, what: str) -> UsageError:
        return UsageError(
            f"The data's {what} have changed since {self.path} was started. Resume with the data "
            "as it was, or choose another --out."
        )

    def reports(self, file: str = REPORTS) -> list[Report]:
        """Without a last line that was cut short, as by a full disk or an unfinished copy."""
        path, reports = self.path / file, []
        for number, line in enumerate(read_text(path).splitlines(True) if path.exists() else [], 1):
            try:
                report = parse_json(line)
            except ValueError:
                report = None
            if isinstance(report, dict) and isinstance(report.get("step"), int):
                reports.append(report)
            elif line.endswith("\n") and line.strip():
                raise UsageError(f"{path}, line {number}, is no report. Correct it, or delete it.")
        return reports

    def log(self, reports: list[Report], is_first: bool, file: str = REPORTS) -> None:
        """A start's first reports replace any later ones, which a killed run may have written."""
        path, reports = self.path / file, list(map(_compact, reports))
        if is_first or in_bucket(path):  # where nothing can be appended
            earlier = [old for old in self.reports(file) if old["step"] < reports[0]["step"]]
            write_whole(path, "".join(json.dumps(report) + "\n" for report in earlier + reports))
        else:
            with path.open("a", encoding="utf-8") as opened:
                opened.writelines(json.dumps(report) + "\n" for report in reports)


def _compact(report: Report) -> Report:
    """Of a large confusion matrix, only the cells that are not 0, as [right, chosen, count]."""
    if len(matrix := np.array(report.get("eval_confusion", []))) <= MOST_CLASSES:
        return report
    cells = np.column_stack([np.argwhere(matrix), matrix[matrix != 0]]).tolist()
    return {k: x for k, x in report.items() if k != "eval_confusion"} | {
        "eval_confusion_cells": cells
    }


def new_run_directory(recipe: str) -> Path:
    """Makes one under runs/, with a name that no other run has taken. Every host calls this."""
    now, number = int(time.time()), 1

    def path() -> Path:
        name = f"{Path(recipe).stem}-{time.strftime('%Y%m%d-%H%M%S', time.localtime(now))}"
        return Path("runs", name if number == 1 else f"{name}-{number}")

    def make() -> None:
        nonlocal number
        Path("runs").mkdir(exist_ok=True)
        while True:
            try:
                return path().mkdir()
            except FileExistsError:
                number += 1

    on_first_host(make)
    now, number = multihost_utils.broadcast_one_to_all(np.array([now, number], np.uint32)).tolist()
    return path()


def enclosing_run(path: Path) -> RunDirectory | None:
    """The run that `path` is, or whose checkpoints or one of them."""
    inside = list(path.parents)[:2] if path.name.isdecimal() or path.name == "checkpoints" else []
    return next((run for run in map(RunDirectory, (path, *inside)) if run.is_run), None)
