"""The files of a run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from zoo._checkpoint.folder import steps_in
from zoo._errors import UsageError, changes
from zoo._runs.base import Base
from zoo._sharding.split import Split
from zoo._storage import absolute, is_occupied, write_whole
from zoo._text import read_text
from zoo._train.fit import Report
from zoo.data import Tokenizer

FORMAT = 2
_LENGTHS = ("steps", "epochs")  # the flags that may grow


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
        try:
            record = json.loads((self.path / "run.json").read_bytes())
            newer = record["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self.path / 'run.json'} is damaged: {error!r}") from error
        if newer:
            raise UsageError(f"{self.path} was written by a newer zoo. Upgrade zoo.")
        return record

    def inferred_splits(self) -> dict[str, Split]:
        stored = self.record().get("inferred_splits", {})
        return {path: Split(*split["axes"], unit=split["unit"]) for path, split in stored.items()}

    def base(self) -> Base | None:
        stored = self.record().get("base")
        return None if stored is None else Base(**stored)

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
        return self.is_run and bool(steps_in(self.checkpoints) or self.reports())

    def check_usable(self, recipe: str, config: Any, total: int | None) -> None:
        """Refuses a directory that holds anything but a run of this config, or a shorter one."""
        if not self.is_run:
            if is_occupied(self.path):
                raise UsageError(
                    f"{self.path} is no run, and nothing is overwritten. Choose another --out."
                )
            return
        record, new = self.record(), as_json(dataclasses.asdict(config))
        # A flag that an older run did not have is as good as unchanged while it has its default.
        defaults = as_json({field.name: field.default for field in dataclasses.fields(config)})
        old = {**defaults, **record["config"], "recipe": _stem(record["recipe"])}
        new["recipe"] = _stem(recipe)
        if _stem(recipe) == old["recipe"] and not self.has_progress:
            return
        if self.is_extended_by(config, total):
            old |= {name: new[name] for name in _LENGTHS if name in new}
        if self._is_base(new.get("pretrained")):
            old["pretrained"] = new["pretrained"]
        if changed := changes(old, dict(reversed(new.items()))):
            raise UsageError(
                f"{self.path} holds a run with another config: {changed}. Nothing is overwritten: "
                "use the same flags to resume, more --steps or --epochs to extend it, or another "
                "--out."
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
        elif (old := self.record())["config"] != record["config"]:  # extended, or moved
            self.write_record(old | {"config": record["config"]})
        for name, text in files.items():
            if not resumed or not (self.path / name).exists():
                write_whole(self.path / name, text)

    def write_record(self, record: dict[str, Any]) -> None:
        write_whole(self.path / "run.json", json.dumps(record, indent=2) + "\n")

    def _other_data(self, what: str) -> UsageError:
        return UsageError(
            f"The data's {what} have changed since {self.path} was started. Resume with the data "
            "as it was, or choose another --out."
        )

    def reports(self) -> list[Report]:
        path = self.path / "metrics.jsonl"
        return [json.loads(line) for line in read_text(path).splitlines()] if path.exists() else []

    def log(self, report: Report) -> None:
        """Replaces any later lines, which a run that was killed wrote after its last checkpoint."""
        reports = [old for old in self.reports() if old["step"] < report["step"]] + [report]
        write_whole(self.path / "metrics.jsonl", "".join(json.dumps(r) + "\n" for r in reports))


def enclosing_run(path: Path) -> RunDirectory | None:
    """The run that `path` is, or whose checkpoints or one of them."""
    inside = list(path.parents)[:2] if path.name.isdecimal() or path.name == "checkpoints" else []
    return next((run for run in map(RunDirectory, (path, *inside)) if run.is_run), None)
