"""Reading checkpoints."""

import os
import re
import warnings
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from zoo._checkpoint.backend import orbax
from zoo._checkpoint.checksum import checksum
from zoo._checkpoint.manifest import (
    CorruptError,
    Manifest,
    named_arrays,
    named_numbers,
    with_numbers,
)
from zoo._errors import UsageError, first_few
from zoo._sharding.layout import array_shardings, with_arrays
from zoo._sharding.placement import is_key
from zoo._storage import check_readable, local_path

T = TypeVar("T")
# The codes of a device out of memory, of a host that is gone, and of storage that may come back.
_NOT_DAMAGE = "RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|CANCELLED"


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
            gives the structure and the annotations, and any dropout rates and `inference` switches.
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
    places = dict(zip(wanted, shardings, strict=True))
    entries = {path: manifest.arrays[path] for path in wanted if path in manifest.arrays}
    targets = {
        entry["name"]: jax.ShapeDtypeStruct(
            entry["shape"], jnp.dtype(entry["dtype"]), sharding=places[path]
        )
        for path, entry in entries.items()
    }
    found = _read(folder, {name: x for name, x in targets.items() if x.size})

    def restored(path: str, old: Any) -> Any:
        if (entry := entries.get(path)) is None:  # optimizer state that an older format lacked
            return jnp.zeros(old.shape, old.dtype, device=places[path])
        target = targets[entry["name"]]
        x = found[entry["name"]] if target.size else jnp.zeros_like(target, device=target.sharding)
        if checksum(x) != entry["checksum"]:
            raise CorruptError(f"The checkpoint {folder} is corrupt: {path} fails its checksum.")
        if is_key(old):
            return jax.random.wrap_key_data(x, impl=entry.get("key"))
        return x.astype(jax.dtypes.canonicalize_dtype(old.dtype))

    if lacking := named_numbers(like).keys() - manifest.numbers.keys():
        warnings.warn(
            f"{folder} has no {first_few(sorted(lacking))}, so the value in `like` is kept. "
            "Checkpoints of format 1 hold no Python numbers.",
            stacklevel=4,
        )
    tree = with_arrays(like, [restored(path, old) for path, old in wanted.items()])
    return with_numbers(tree, manifest.numbers), manifest


def _read(folder: Path, targets: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    ocp = orbax()
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        how = ocp.checkpoint_utils.construct_restore_args(targets)
        try:
            return checkpointer.restore(
                folder / "arrays", args=ocp.args.PyTreeRestore(targets, how, partial_restore=True)
            )
        except Exception as error:  # damage shows as any kind of error
            if isinstance(error, MemoryError) or re.search(_NOT_DAMAGE, str(error)):
                raise
            check_readable(folder)
            reason = str(error).partition("\n")[0][:160]
            raise CorruptError(f"The checkpoint {folder} is corrupt ({reason}).") from error
