"""A directory of checkpoints: which are zoo's, which are complete, and which is the best."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from zoo._base import UsageError, forget_listings, in_bucket, is_link, write_whole
from zoo._checkpoint.backend import COMMITTED, UNFINISHED, committed_as

SCORES = "scores.json"
ORBAX_NOTES = "_CHECKPOINT_METADATA"
_PARTS = {"arrays", "manifest", ORBAX_NOTES, COMMITTED}


class Survey(NamedTuple):
    """Whatever in a directory has the name of a checkpoint."""

    complete: list[Path]  # though perhaps damaged since
    unfinished: list[Path]
    foreign: list[Path]


def survey(directory: Path) -> Survey:
    """For the holder of the directory's lock."""
    found = Survey([], [], [])
    for path in _named_as_checkpoints(directory):
        if _is_complete(path):
            found.complete.append(path)
        elif path.is_dir() and not _is_committed(path) and _was_being_written(path):
            found.unfinished.append(path)
        else:
            found.foreign.append(path)
    return found


def steps_in(directory: Path) -> list[int]:
    """Of the complete checkpoints, oldest first. Another process may be saving meanwhile."""
    return sorted(int(path.name) for path in _named_as_checkpoints(directory) if _is_complete(path))


def _named_as_checkpoints(directory: Path) -> list[Path]:
    forget_listings(directory)
    found = sorted(directory.iterdir()) if directory.is_dir() else []
    return [p for p in found if re.fullmatch("0|[1-9][0-9]*", p.name.removesuffix(UNFINISHED))]


def _is_complete(path: Path) -> bool:
    if not (path.is_dir() and _is_committed(path) and _has_a_manifest(path)):
        return False
    written_as = committed_as(path)  # a copy under another number is not that step's
    return written_as is None or written_as.rpartition("/")[2] == path.name


def holds_only_a_checkpoint(folder: Path) -> bool:
    return {path.name.removesuffix(UNFINISHED) for path in folder.iterdir()} <= _PARTS


def _is_committed(folder: Path) -> bool:
    """Orbax renames a local folder when it is complete. In a bucket, it then adds a file."""
    if folder.name.endswith(UNFINISHED):
        return False
    return not in_bucket(folder) or (folder / COMMITTED).exists()


def _has_a_manifest(folder: Path) -> bool:
    """Or had one, by Orbax's notes: a checkpoint that has lost it must not go unnoticed."""
    return (folder / "manifest" / "metadata").exists() or b'"manifest"' in _notes(folder)


def _was_being_written(folder: Path) -> bool:
    if is_link(folder) or not holds_only_a_checkpoint(folder):
        return False
    notes = _notes(folder)
    if b'"arrays"' in notes:  # Orbax lists the parts once all are written
        return b'"manifest"' in notes
    return bool(notes) or folder.name.endswith(UNFINISHED)


def _notes(folder: Path) -> bytes:
    try:
        return (folder / ORBAX_NOTES).read_bytes()
    except (FileNotFoundError, IsADirectoryError):
        return b""


def read_scores(directory: Path) -> dict[int, float]:
    """By step. Higher is better."""
    if not (path := directory / SCORES).exists():
        return {}
    try:
        return {int(step): float(score) for step, score in json.loads(path.read_bytes()).items()}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(
            f"{path} is damaged, or is not zoo's. Move it away, and the best checkpoint is chosen "
            "among later ones."
        ) from error


def write_scores(directory: Path, scores: Mapping[int, float]) -> None:
    write_whole(directory / SCORES, json.dumps(scores))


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
