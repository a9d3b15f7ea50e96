"""Reading checkpoints."""

import os
import warnings
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from zoo._checkpoint.backend import orbax
from zoo._checkpoint.checksum import checksum
from zoo._checkpoint.manifest import CorruptError, Manifest, named_arrays
from zoo._errors import UsageError
from zoo._sharding.layout import array_shardings, with_arrays
from zoo._sharding.placement import is_key
from zoo._storage import local_path

T = TypeVar("T")


def steps_in(directory: Path) -> list[int]:
    """Of the complete checkpoints, oldest first. Orbax renames a folder when it is complete."""
    found = directory.iterdir() if directory.is_dir() else ()
    return sorted(int(path.name) for path in found if path.name.isdecimal() and path.is_dir())


def load_checkpoint(
    directory: str | os.PathLike[str], like: T, mesh: Mesh | None = None, *, step: int | None = None
) -> T:
    """Reads a checkpoint, onto any mesh.

    Args:
        directory: a directory of checkpoints, one of those, or a run directory.
        like: a `TrainState`, or a model to load alone; real, or from `eqx.filter_eval_shape`. It
            gives the structure and the annotations.
        mesh: where the arrays go; by default, where those of `like` are.
        step: which checkpoint; by default the newest that is intact.
    """
    directory = local_path(directory).resolve()
    if (directory / "manifest").is_dir():
        return _restore(directory, like, mesh)[0]
    if (directory / "run.json").is_file():
        directory /= "checkpoints"
    steps = steps_in(directory)
    if not steps or (step is not None and step not in steps):
        wanted = "" if step is None else f" of step {step}, only of {steps}"
        raise UsageError(f"{directory} has no checkpoint{wanted}.")
    return newest_intact(directory, steps if step is None else [step], like, mesh)[0]


def newest_intact(
    directory: Path, steps: list[int], like: T, mesh: Mesh | None
) -> tuple[T, Manifest]:
    for before, step in zip(steps[-2::-1], steps[::-1], strict=False):
        try:
            return _restore(directory / str(step), like, mesh)
        except CorruptError as error:
            warnings.warn(f"{error} Falling back to step {before}.", stacklevel=3)
    return _restore(directory / str(steps[0]), like, mesh)


def _restore(folder: Path, like: T, mesh: Mesh | None) -> tuple[T, Manifest]:
    manifest = Manifest.read(folder)
    manifest.check_fits(like, folder)
    wanted, here = named_arrays(like), jnp.zeros(()).sharding
    shardings: list[Any] = [getattr(x, "sharding", None) or here for x in wanted.values()]
    if mesh is not None:
        shardings = array_shardings(like, mesh, warn=True)
    entries = [manifest.arrays[path] for path in wanted]
    targets = {
        entry["name"]: jax.ShapeDtypeStruct(
            entry["shape"], jnp.dtype(entry["dtype"]), sharding=sharding
        )
        for entry, sharding in zip(entries, shardings, strict=True)
    }
    found = _read(folder, {name: x for name, x in targets.items() if x.size})
    arrays = []
    for (path, old), entry in zip(wanted.items(), entries, strict=True):
        target = targets[entry["name"]]
        x = found[entry["name"]] if target.size else jnp.zeros_like(target, device=target.sharding)
        if checksum(x) != entry["checksum"]:
            raise CorruptError(f"The checkpoint {folder} is corrupt: {path} fails its checksum.")
        arrays.append(jax.random.wrap_key_data(x, impl=entry.get("key")) if is_key(old) else x)
    return with_arrays(like, arrays), manifest


def _read(folder: Path, targets: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    ocp = orbax()
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        how = ocp.checkpoint_utils.construct_restore_args(targets)
        try:
            return checkpointer.restore(
                folder / "arrays", args=ocp.args.PyTreeRestore(targets, how, partial_restore=True)
            )
        except Exception as error:  # damage shows as any kind of error
            if isinstance(error, MemoryError | PermissionError) or "RESOURCE_EXHAUSTED" in str(
                error
            ):
                raise
            reason = str(error).partition("\n")[0][:160]
            raise CorruptError(f"The checkpoint {folder} is corrupt ({reason}).") from error
