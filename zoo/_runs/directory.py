"""The files of a run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from zoo._checkpoint.load import steps_in
from zoo._errors import UsageError, changes
from zoo._sharding.split import Split
from zoo._storage import write_whole
from zoo._text import read_text
from zoo._train.fit import Report
from zoo.data import Tokenizer

FORMAT = 2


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

    @property
    def has_progress(self) -> bool:
        """Whether anything here would be lost by starting afresh."""
        return self.is_run and bool(steps_in(self.checkpoints) or self.reports())

    def check_usable(self, recipe: str, config: Any) -> None:
        """Refuses a directory that holds anything but a run of this recipe and config."""
        if not self.is_run:
            if self.path.exists() and any(not p.name.startswith(".") for p in self.path.iterdir()):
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
        if changed := changes(old, dict(reversed(new.items()))):
            raise UsageError(
                f"{self.path} holds a run with another config: {changed}. Nothing is overwritten: "
                "use the same flags to resume, or another --out."
            )
        copy = self.path / "recipe.py"
        if recipe.endswith(".py") and _differs(copy, read_text(Path(recipe))):
            raise UsageError(
                f"{recipe} has changed since {self.path} was started. To go on with the new code, "
                f"copy it over {copy}, which holds the old. Or choose another --out."
            )

    def start(self, record: dict[str, Any], tokenizer: Tokenizer | None) -> None:
        record, files = as_json({"format": FORMAT, **record}), {}
        if record["recipe"].endswith(".py"):
            files["recipe.py"] = read_text(Path(record["recipe"]))
        if tokenizer is not None:
            files["tokenizer.json"] = tokenizer.definition
            files["tokenizer_config.json"] = json.dumps(tokenizer.settings, indent=2)
        if not (resumed := self.has_progress):
            write_whole(self.path / "run.json", json.dumps(record, indent=2) + "\n")
        elif self.record()["classes"] != record["classes"]:
            raise self._other_data("classes")
        elif tokenizer is not None and _differs(self.path / "tokenizer.json", tokenizer.definition):
            raise self._other_data("characters or tokens")
        for name, text in files.items():
            if not resumed or not (self.path / name).exists():
                write_whole(self.path / name, text)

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
