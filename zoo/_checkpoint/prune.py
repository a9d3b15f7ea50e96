"""Deleting checkpoints. Orbax's own clean-up would take any folder beside them for one."""

import re
from collections.abc import Mapping
from pathlib import Path

from zoo._base import UsageError, files_in, in_bucket, is_link, remove
from zoo._checkpoint.backend import COMMITTED, UNFINISHED
from zoo._checkpoint.folder import (
    ORBAX_NOTES,
    SCORES,
    best_of,
    holds_only_a_checkpoint,
    read_scores,
    steps_in,
    survey,
)
from zoo._checkpoint.manifest import Manifest


def clear_for_writing(directory: Path) -> None:
    """Removes what killed saves have left. Refuses anyone else's files under names of ours."""
    found = survey(directory)
    if found.foreign:
        raise UsageError(
            f"{found.foreign[0]} is not a checkpoint that zoo saved under that name. Move it, "
            "or save to a directory that holds only checkpoints."
        )
    if (directory / SCORES).exists() and not found.complete:
        if not found.unfinished:
            raise UsageError(
                f"{directory} has a {SCORES} but no checkpoint, and zoo keeps its own scores under "
                "that name. Move it, or save to a directory that holds only checkpoints."
            )
        read_scores(directory)  # which refuses anyone else's
        remove(directory / SCORES)  # of the first save, which was killed
    for folder in found.unfinished:
        _delete_unfinished(folder)


def prune(directory: Path, keep: int, scores: Mapping[int, float]) -> None:
    """Keeps the newest and the best. One that was saved by the clock lasts until the next."""
    manifests = {step: _if_ours(directory / str(step)) for step in steps_in(directory)}
    ours = {step: manifest for step, manifest in manifests.items() if manifest is not None}
    asked_for = [step for step, manifest in ours.items() if not manifest.progress.get("by_clock")]
    kept = {*asked_for[-keep:], max(ours, default=None), best_of(ours, scores)}
    for manifest in ours.values():  # those that a run found here, and cannot tell are its own
        kept |= set(manifest.progress.get("found", ()))
    for step in ours.keys() - kept:
        folder, newest = directory / str(step), directory / str(max(ours))
        # A link, or a file of a kind that Orbax has not just written again, is someone's own.
        if is_link(folder) or not holds_only_a_checkpoint(folder):
            continue
        if _kinds_of_file(folder) <= _kinds_of_file(newest):
            _delete_unfinished(_uncommit(folder))


def _kinds_of_file(folder: Path) -> set[str]:
    """Their names, without the numbers of hosts and the random ones of data."""
    return {re.sub(r"[0-9a-f]{32}|\d+", "#", path.name) for path in files_in(folder)}


def _if_ours(folder: Path) -> Manifest | None:
    """A manifest that is intact shows that zoo wrote the folder, and under this name."""
    try:
        manifest = Manifest.read(folder)
    except (UsageError, PermissionError):
        return None
    return manifest if str(manifest.step) == folder.name else None


def _uncommit(folder: Path) -> Path:
    """In one step, so that a kill never leaves a part of a checkpoint that counts as whole."""
    if in_bucket(folder):
        remove(folder / COMMITTED)
        return folder
    return folder.rename(folder.with_name(folder.name + UNFINISHED))


def _delete_unfinished(folder: Path) -> None:
    """Orbax's notes go last, since the folder is known by them."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name == ORBAX_NOTES):
        remove(path)
    remove(folder)
