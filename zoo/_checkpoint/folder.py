"""A directory of checkpoints: which are complete, and which is the best."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from zoo._errors import UsageError
from zoo._storage import forget_listings, in_bucket, write_whole

COMMITTED = "commit_success.txt"
_SCORES = "scores.json"


def steps_in(directory: Path) -> list[int]:
    """Of the complete checkpoints, oldest first.

    Orbax renames a local folder when it is complete. In a bucket, it then adds a file.
    """
    forget_listings(directory)
    found = directory.iterdir() if directory.is_dir() else ()
    folders = [path for path in found if path.name.isdecimal() and path.is_dir()]
    if in_bucket(directory):
        folders = [path for path in folders if (path / COMMITTED).exists()]
    return sorted(int(path.name) for path in folders)


def read_scores(directory: Path) -> dict[int, float]:
    """By step. Higher is better."""
    if not (path := directory / _SCORES).exists():
        return {}
    try:
        return {int(step): float(score) for step, score in json.loads(path.read_bytes()).items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{path} is damaged. Delete it, and the best checkpoint is chosen among later ones."
        ) from error


def write_scores(directory: Path, scores: Mapping[int, float]) -> None:
    write_whole(directory / _SCORES, json.dumps(scores))


def best_of(steps: Collection[int], scores: Mapping[int, float]) -> int | None:
    """The latest of those with the highest score."""
    scored = [step for step in steps if step in scores]
    return max(scored, key=lambda step: (scores[step], step), default=None)


def best_step(directory: Path) -> int:
    if (step := best_of(steps_in(directory), read_scores(directory))) is None:
        raise UsageError(
            f"No checkpoint in {directory} has a score, so none is known to be the best. Take the "
            "newest, or name one by its folder."
        )
    return step
