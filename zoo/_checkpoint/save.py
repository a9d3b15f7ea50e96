"""Writing checkpoints."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from zoo._checkpoint.backend import orbax
from zoo._checkpoint.checksum import checksum
from zoo._checkpoint.folder import COMMITTED, best_of, read_scores, steps_in, write_scores
from zoo._checkpoint.lock import locked
from zoo._checkpoint.manifest import (
    Manifest,
    Shared,
    adapter_scales,
    is_train_state,
    named_arrays,
    named_numbers,
    raw,
)
from zoo._errors import UsageError, check_count
from zoo._sharding.hosts import on_first_host
from zoo._sharding.placement import check_alive, is_key
from zoo._storage import absolute

KEEP = 3


class Writer:
    """Saves in the background. Nothing is overwritten: Orbax's `force` loses both when killed."""

    def __init__(self, directory: Path, keep: int | None, shared: Mapping[str, Shared]):
        self.directory, self.keep, self.shared = directory, keep, shared
        self.scores = read_scores(directory)
        ocp = orbax()
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self, cleanup_tmp_directories=True, save_root_metadata=False
        )
        self.manager = ocp.CheckpointManager(directory, options=options)

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax asks this before it deletes any."""
        steps = [checkpoint.step for checkpoint in checkpoints]
        newest = steps if self.keep is None else sorted(steps)[-self.keep :]
        return [step in newest or step == best_of(steps, self.scores) for step in steps]

    def note_score(self, step: int, score: float) -> None:
        """Call this before saving that step. Later scores are from a run that was killed."""
        self.wait()
        self.scores = {earlier: x for earlier, x in self.scores.items() if earlier < step}
        if not math.isnan(score):
            self.scores[step] = score
        on_first_host(lambda: write_scores(self.directory, self.scores))

    def save(self, tree: PyTree, progress: dict[str, Any]) -> None:
        """Returns once the arrays are on the host, and so may be donated."""
        self.wait()
        named, numbers = named_arrays(tree), named_numbers(tree) | adapter_scales(tree)
        check_alive(list(named.values()))
        arrays: dict[str, jax.Array] = {}
        entries: dict[str, dict[str, Any]] = {}
        for number, (path, given) in enumerate(named.items()):
            x, name = jnp.asarray(raw(given)), f"{number}"
            entries[path] = {"name": name, "shape": list(x.shape), "dtype": x.dtype.name}
            entries[path] |= {"checksum": checksum(x)}
            entries[path] |= {"key": str(jax.random.key_impl(given))} if is_key(given) else {}
            if path in self.shared and self.shared[path].checksum == entries[path]["checksum"]:
                entries[path]["in_base"] = self.shared[path].path
            elif x.size:  # Orbax refuses an empty array
                arrays[name] = x
        if not arrays:
            raise UsageError(f"There is no array to save in this {type(tree).__name__}.")
        steps = steps_in(self.directory)
        step = int(tree.step) if is_train_state(tree) else max(steps, default=-1) + 1
        if steps and step <= steps[-1]:
            if step == steps[-1] and Manifest.read(self.directory / str(step)).arrays == entries:
                return
            raise UsageError(
                f"{self.directory} already has a checkpoint of step {steps[-1]}, so one of step "
                f"{step} would hide or replace it. Save to another directory."
            )
        ocp = orbax()
        with self._explaining():
            manifest = ocp.args.JsonSave(Manifest(step, entries, progress, numbers).to_json())
            items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), manifest=manifest)
            self.manager.save(step, args=items, force=True)  # here, force ignores only the interval

    def wait(self) -> None:
        with self._explaining():
            self.manager.wait_until_finished()

    def set_aside_after(self, step: int) -> None:
        """Renames the later checkpoints, which are corrupt, so their steps can be saved anew."""

        def rename() -> None:
            for later in (n for n in steps_in(self.directory) if n > step):
                names = (self.directory / f"corrupt-{later}-{i}" for i in itertools.count())
                (self.directory / str(later)).rename(next(n for n in names if not n.exists()))

        on_first_host(rename)
        self.manager.reload()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error).partition(" [source")[0].rpartition(": ")[2][:200]
            if re.search("No space left|quota|File too large", str(error), re.I):
                remedy = "Make room on the disk, and run again."
            elif jax.process_count() > 1 and not re.search("permission", str(error), re.I):
                remedy = "Another host may have died: look at the others' output, and run again."
            else:
                remedy = "Check that the directory can be written to, and run again."
            raise OSError(
                f"Could not write a checkpoint to {self.directory}: {reason}\nThe earlier ones are "
                f"intact. {remedy}"
            ) from error


@contextlib.contextmanager
def writing(
    directory: str | os.PathLike[str],
    keep: int | None = KEEP,
    shared: Mapping[str, Shared] | None = None,
) -> Iterator[Writer]:
    """The arrays at the paths in `shared` are not stored while they equal the base model's."""
    check_count("The number of checkpoints to keep", 1 if keep is None else keep)
    directory = absolute(directory)
    numbered = [p for p in directory.iterdir() if p.name.isdecimal()] if directory.is_dir() else []
    for folder in numbered:
        # Orbax would delete it as an old checkpoint. One that it was deleting may be empty.
        names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
        if names and not names & {"arrays", "manifest", "_CHECKPOINT_METADATA", COMMITTED}:
            raise UsageError(f"{folder} is not a checkpoint. Save to a directory of their own.")
    with locked(directory):
        writer = Writer(directory, keep, shared or {})
        try:
            yield writer
        finally:
            try:
                writer.wait()
            finally:
                with contextlib.suppress(Exception):  # it would raise wait's error again
                    writer.manager.close()


def save_checkpoint(
    directory: str | os.PathLike[str], state: PyTree, *, keep: int | None = KEEP, wait: bool = True
) -> Callable[[], None]:
    """Saves a `TrainState` under its step, or any model under the next free number.

    Args:
        directory: a path or a gs:// URL, which holds only checkpoints.
        state: what to save.
        keep: how many of the newest checkpoints stay there. None keeps all.
        wait: if False, the files are written while training goes on.

    Returns:
        A function that waits for the write, and raises if it failed. With `wait=False`, call it
        before saving again or exiting.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(writing(directory, keep)).save(state, {})
        return stack.close if wait else stack.pop_all().close
