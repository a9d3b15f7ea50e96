"""Writing checkpoints."""

import concurrent.futures
import contextlib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from zoo._base import UsageError, absolute, check_count, forget_listings
from zoo._checkpoint.backend import UNFINISHED, check_stored, orbax, plainly_named
from zoo._checkpoint.checksums import checksum
from zoo._checkpoint.folder import read_scores, steps_in, write_scores
from zoo._checkpoint.lock import locked
from zoo._checkpoint.manifest import (
    Manifest,
    Shared,
    is_train_state,
    named_arrays,
    named_numbers,
    raw,
    static_settings,
)
from zoo._checkpoint.prune import clear_for_writing, prune
from zoo._sharding import check_alive, is_key, on_first_host

KEEP = 3


class Writer:
    """Saves in the background. Nothing is overwritten: Orbax's `force` loses both when killed."""

    def __init__(self, directory: Path, keep: int | None, shared: Mapping[str, Shared]):
        self.directory, self.keep, self.shared = directory, keep, shared
        self.scores = read_scores(directory)
        self._stored_scores = dict(self.scores)
        self._in_progress: tuple[int, dict[str, Any]] = (0, {})  # its step, and its arrays' shapes
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._finishing: concurrent.futures.Future[None] | None = None
        ocp = orbax()
        self._checkpointer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(),
            async_options=ocp.AsyncOptions(post_finalization_callback=self._before_commit),
            # An unfinished checkpoint is known by these notes, so they must be its first file.
            checkpoint_metadata_store=ocp.metadata.metadata_store(
                enable_write=True, blocking_write=True
            ),
        )

    @property
    def is_busy(self) -> bool:
        return self._finishing is not None and not self._finishing.done()

    def note_score(self, step: int, score: float) -> None:
        """Call this before saving that step. Later scores are from a run that was killed."""
        self.wait()
        self.scores = {earlier: x for earlier, x in self.scores.items() if earlier < step}
        if not math.isnan(score):
            self.scores[step] = score

    def save(self, tree: PyTree, progress: dict[str, Any]) -> None:
        """Returns once the arrays are on the host, and so may be donated."""
        self.wait()
        named, numbers = named_arrays(tree), named_numbers(tree) | static_settings(tree)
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
                on_first_host(self._store_scores)
                return
            raise UsageError(
                f"{self.directory} already has a checkpoint of step {steps[-1]}, so one of step "
                f"{step} would hide or replace it. Save to another directory."
            )
        ocp = orbax()
        with self._explaining():
            manifest = ocp.args.JsonSave(Manifest(step, entries, progress, numbers).to_json())
            items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), manifest=manifest)
            self._in_progress = step, {name: x.shape for name, x in arrays.items()}
            with contextlib.ExitStack() as stack:
                for_orbax = stack.enter_context(plainly_named(self.directory))
                self._checkpointer.save(for_orbax / str(step), args=items)
                self._finishing = self._thread.submit(self._finish, stack.pop_all())

    def _before_commit(self) -> None:
        """Orbax calls this on the first host. If it raises, the checkpoint never counts."""
        step, shapes = self._in_progress
        forget_listings(self.directory)
        folder = self.directory / f"{step}{UNFINISHED}"
        if not folder.exists():  # a bucket's is written in place
            folder = self.directory / str(step)
        Manifest.read(folder)
        with plainly_named(folder / "arrays") as arrays:
            check_stored(arrays, shapes)
        self._store_scores()

    def _store_scores(self) -> None:
        if self.scores != self._stored_scores:
            write_scores(self.directory, self.scores)
            self._stored_scores = dict(self.scores)

    def _finish(self, while_writing: contextlib.ExitStack) -> None:
        with while_writing:
            self._checkpointer.wait_until_finished()
        if self.keep is not None and jax.process_index() == 0:
            prune(self.directory, self.keep, self.scores)

    def wait(self) -> None:
        finishing, self._finishing = self._finishing, None
        if finishing is not None:
            with self._explaining():
                finishing.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._thread.shutdown()
            with contextlib.suppress(Exception):  # it would raise wait's error again
                self._checkpointer.close()

    def set_aside_after(self, step: int) -> None:
        """Renames the later checkpoints, which are corrupt, so their steps can be saved anew."""

        def rename() -> None:
            for later in (n for n in steps_in(self.directory) if n > step):
                names = (self.directory / f"corrupt-{later}-{i}" for i in itertools.count())
                (self.directory / str(later)).rename(next(n for n in names if not n.exists()))

        on_first_host(rename)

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
    with locked(directory):
        on_first_host(lambda: clear_for_writing(directory))
        with contextlib.closing(Writer(directory, keep, shared or {})) as writer:
            yield writer


def save_checkpoint(
    directory: str | os.PathLike[str], state: PyTree, *, keep: int | None = KEEP, wait: bool = True
) -> Callable[[], None]:
    """Saves a `TrainState` under its step, or any model under the next free number.

    Args:
        directory: a path or a gs:// URL. Other files and folders in it are left alone.
        state: what to save: its arrays, and its Python numbers and strings.
        keep: how many of the newest checkpoints stay there. None keeps all.
        wait: if False, the files are written while training goes on.

    Returns:
        A function that waits for the write, and raises if it failed. With `wait=False`, call it
        before saving again or exiting.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(writing(directory, keep)).save(state, {})
        return stack.close if wait else stack.pop_all().close
