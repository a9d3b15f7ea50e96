"""The files of a run."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from zoo._errors import UsageError
from zoo._train.fit import Report

FORMAT = 1


def write_whole(path: Path, text: str) -> None:
    """A kill or a full disk leaves the old file, never a part of the new one."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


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
        if changed := [name for name in reversed(new) if new[name] != old[name]]:
            listed = "; ".join(
                f"{name} was {old[name]!r} and is {new[name]!r}" for name in changed[:3]
            )
            raise UsageError(
                f"{self.path} holds a run with another config: {listed}. Nothing is overwritten: "
                "use the same flags to resume, or another --out."
            )

    def start(self, record: dict[str, Any], tokenizer: str | None) -> None:
        record = as_json({"format": FORMAT, **record})
        if not self.is_run:
            write_whole(self.path / "run.json", json.dumps(record, indent=2) + "\n")
        elif self.record()["classes"] != record["classes"]:
            raise UsageError(f"The data's classes have changed since {self.path} was started.")
        if record["recipe"].endswith(".py") and not (self.path / "recipe.py").exists():
            write_whole(self.path / "recipe.py", Path(record["recipe"]).read_text("utf-8"))
        if tokenizer is not None and not (self.path / "tokenizer.json").exists():
            write_whole(self.path / "tokenizer.json", tokenizer)

    def reports(self) -> list[Report]:
        path = self.path / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def log(self, report: Report) -> None:
        """Replaces any later lines, which a run that was killed wrote after its last checkpoint."""
        reports = [old for old in self.reports() if old["step"] < report["step"]] + [report]
        write_whole(self.path / "metrics.jsonl", "".join(json.dumps(r) + "\n" for r in reports))
