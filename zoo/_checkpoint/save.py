"""Writing checkpoints."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from zoo._checkpoint.backend import orbax
from zoo._checkpoint.checksum import checksum
from zoo._checkpoint.load import steps_in
from zoo._checkpoint.manifest import Manifest, is_train_state, named_arrays, named_numbers, raw
from zoo._errors import UsageError, check_count
from zoo._sharding.hosts import on_first_host
from zoo._sharding.placement import check_alive, is_key
from zoo._storage import local_path

KEEP = 3


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Makes the directory, and keeps other writers out. The lock dies with the process."""
    from filelock import FileLock, Timeout

    lock = FileLock(directory / ".lock", blocking=False, thread_local=False)

    def acquire() -> None:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UsageError(
                f"{directory} is in use by another live run. Stop that one, or choose another."
            ) from None

    on_first_host(acquire)
    try:
        yield
    finally:
        lock.release()


class Writer:
    """Saves in the background. Nothing is overwritten: Orbax's `force` loses both when killed."""

    def __init__(self, directory: Path, manager: Any):
        self.directory, self.manager = directory, manager

    def save(self, tree: PyTree, progress: dict[str, Any]) -> None:
        """Returns once the arrays are on the host, and so may be donated."""
        self.wait()
        named, numbers = named_arrays(tree), named_numbers(tree)
        check_alive(list(named.values()))
        arrays: dict[str, jax.Array] = {}
        entries: dict[str, dict[str, Any]] = {}
        for number, (path, given) in enumerate(named.items()):
            x, name = jnp.asarray(raw(given)), f"{number}"
            entries[path] = {"name": name, "shape": list(x.shape), "dtype": x.dtype.name}
            entries[path] |= {"checksum": checksum(x)}
            entries[path] |= {"key": str(jax.random.key_impl(given))} if is_key(given) else {}
            arrays |= {name: x} if x.size else {}  # Orbax refuses an empty array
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
def writing(directory: str | os.PathLike[str], keep: int | None = KEEP) -> Iterator[Writer]:
    check_count("The number of checkpoints to keep", 1 if keep is None else keep)
    directory, ocp = local_path(directory).resolve(), orbax()
    for folder in (directory / str(step) for step in steps_in(directory)):
        # Orbax would delete it as an old checkpoint. One that it was deleting may be empty.
        names = set(os.listdir(folder)) if folder.is_dir() else {folder.name}
        if names and not names & {
            "arrays",
            "manifest",
            "_CHECKPOINT_METADATA",
            "commit_success.txt",
        }:
            raise UsageError(f"{folder} is not a checkpoint. Save to a directory of their own.")
    with locked(directory):
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep, cleanup_tmp_directories=True, save_root_metadata=False
        )
        writer = Writer(directory, ocp.CheckpointManager(directory, options=options))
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
        directory: holds only checkpoints.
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
