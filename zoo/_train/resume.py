"""Where a call of `fit` stands among the checkpoints in its directory."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh

from zoo._base import UsageError, changes
from zoo._checkpoint import CorruptError, Manifest, Writer, named_arrays, newest_intact, steps_in
from zoo._train.identity import began_from, is_saved_in
from zoo._train.state import TrainState

Progress = dict[str, Any]  # a manifest's

_OWN_DIRECTORY = (
    "To train this model, give it a checkpoint_dir of its own. To go on with that run, pass the "
    "state of its newest checkpoint, from zoo.load_checkpoint."
)


class Resumed(NamedTuple):
    state: TrainState | None  # None to go on with the caller's
    identity: Progress  # what tells this run from others, for its next checkpoints
    position: int  # batches taken
    sums: dict[str, float]  # of the metrics since the last report
    reported: int  # that report's step


def resumed(
    writer: Writer, given: TrainState, mesh: Mesh, mine: Progress, own_run: bool
) -> Resumed:
    """`mine` is the identity of a run that begins at `given`."""
    directory, step = writer.directory, int(given.step)
    steps = steps_in(directory)
    if steps and steps[-1] > step:
        own = named_arrays(given)  # what a checkpoint leaves to the base model is among these
        state, manifest = newest_intact(directory, steps, given, mesh, lambda _: own)
        if manifest.step > step:
            origin = _newest_progress(directory, [n for n in steps if n <= manifest.step])
            _check_same_call(origin, mine, writer)
            if not own_run:
                _check_same_start(origin, mine, given, directory)
            writer.set_aside_after(manifest.step)
            saved, identity = manifest.progress, mine | {"found": origin.get("found", [])}
            position = saved.get("position", manifest.step - step)
            reported = saved.get("reported", manifest.step)
            return Resumed(state, identity, position, saved.get("sums", {}), reported)
        steps = [each for each in steps if each <= manifest.step]
    if steps and steps[-1] == step:
        found = _from_the_newest(directory, given, mine)
    else:  # the state is past them all, and nothing shows that it comes from them: so they stay
        found = Resumed(None, mine | {"found": steps}, 0, {}, step)
    writer.set_aside_after(max(steps, default=step))
    return found


def _from_the_newest(directory: Path, given: TrainState, mine: Progress) -> Resumed:
    """Unless these are the batches that it stopped in the middle of, they are new ones."""
    manifest = Manifest.read(directory / str(int(given.step)))
    if not is_saved_in(manifest, given.model):
        raise UsageError(
            f"{directory} has a checkpoint of step {manifest.step} with other weights than those "
            f"that fit was given. {_OWN_DIRECTORY}"
        )
    saved = manifest.progress
    identity = mine | {"found": saved.get("found", [])}
    same_order = mine["order"] and saved.get("order") == mine["order"]
    if not same_order or _differ(saved.get("data"), mine["data"]) or saved["exhausted"]:
        return Resumed(None, identity, 0, {}, manifest.step)
    identity |= {"first": saved.get("first", mine["first"])}
    identity |= {name: saved.get(name) for name in ("start", "initial")}
    return Resumed(None, identity, saved["position"], saved["sums"], saved["reported"])


def _newest_progress(directory: Path, steps: list[int]) -> Progress:
    """`save_checkpoint` stores none, but may have added to what `fit` saved."""
    for step in reversed(steps):
        with contextlib.suppress(CorruptError):
            if progress := Manifest.read(directory / str(step)).progress:
                return progress
    return {}


def _check_same_call(saved: Progress, mine: Progress, writer: Writer) -> None:
    directory, order, first = writer.directory, mine["order"], saved.get("first", mine["first"])
    if order and saved.get("order") not in (None, order):
        raise UsageError(
            f"{directory} was trained on other batches: {changes(saved['order'], order)}. Resume "
            "with the same data, or start a new directory; zoo.load_checkpoint can carry the "
            "weights over."
        )
    if first > mine["first"]:
        raise UsageError(
            f"The newest checkpoint in {directory} is from a later call of fit, which began at "
            f"step {first}; this one begins at {mine['first']}. Give each call its own "
            "checkpoint_dir, or make one call with zoo.data.batches(..., epochs=n)."
        )
    if first < mine["first"]:
        raise UsageError(
            f"fit was given a state of step {mine['first']}, but {directory} holds a run that "
            f"began at step {first} and has gone further. {_OWN_DIRECTORY}"
        )
    if _differ(saved.get("data"), mine["data"]):
        raise UsageError(
            f"The data has changed since {directory} was started: its examples are not the "
            "same. Resume with the data as it was, or start a new directory; "
            "zoo.load_checkpoint can carry the weights over."
        )
    if writer.scores and _differ(saved.get("scored_on"), mine["scored_on"]):
        raise UsageError(
            f"The evaluation data has changed since {directory} was started, so new scores "
            "cannot be compared with the old. Put it back as it was; or delete scores.json "
            "there, and the best checkpoint is chosen among later ones."
        )


def _check_same_start(saved: Progress, mine: Progress, given: TrainState, directory: Path) -> None:
    if not saved:
        raise UsageError(
            f"The checkpoints in {directory} are from save_checkpoint, so fit cannot tell that "
            f"they come from the model that it was given. {_OWN_DIRECTORY}"
        )
    if not began_from(given.model, mine["start"], saved):
        raise UsageError(
            f"{directory} holds a run that began from other initial weights. {_OWN_DIRECTORY}"
        )


def _differ(fingerprint: int | None, other: int | None) -> bool:
    return None not in (fingerprint, other) and fingerprint != other
