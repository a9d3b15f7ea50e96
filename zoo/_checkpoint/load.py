"""Reading checkpoints."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from zoo._base import UsageError, check_readable, first_few, warn
from zoo._checkpoint.backend import orbax
from zoo._checkpoint.checksums import checksum
from zoo._checkpoint.folder import best_step, steps_in
from zoo._checkpoint.manifest import (
    CorruptError,
    Manifest,
    is_train_state,
    named_arrays,
    named_numbers,
    with_numbers,
)
from zoo._checkpoint.older import arrays_of, is_stacked_state
from zoo._sharding import array_shardings, is_key, with_arrays

T = TypeVar("T")
# The codes of a device out of memory, of a host that is gone, and of storage that may come back.
_NOT_DAMAGE = "RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|CANCELLED"


# From the paths of the arrays that a checkpoint lacks, with their entries, to those arrays.
Base = Callable[[dict[str, dict[str, Any]]], dict[str, Any]]


def read_checkpoint(
    directory: Path, like: T, mesh: Mesh | None, step: int | str | None, base: Base
) -> T:
    """As `zoo.load_checkpoint`, from a directory of checkpoints or one of those."""
    if (directory / "manifest").is_dir():
        if step not in (None, Manifest.read(directory).step):
            raise UsageError(f"{directory} is one checkpoint. To choose, give {directory.parent}.")
        return _restore(directory, like, mesh, base)[0]
    steps = steps_in(directory)
    if step == "best" and steps:
        step = best_step(directory)
    if not steps or (step is not None and step not in steps):
        wanted = "" if step is None else f" of step {step}, only of {steps}"
        raise UsageError(f"{directory} has no checkpoint{wanted}.")
    if step is None and is_train_state(like):  # which says what step it is of
        return newest_intact(directory, steps, like, mesh, base)[0]
    chosen = steps[-1] if step is None else int(step)
    try:
        return _restore_step(directory, chosen, like, mesh, base)[0]
    except CorruptError as error:
        if not (earlier := [each for each in steps if each < chosen]):
            raise
        raise CorruptError(
            f"{error} To take the one before it, name {directory / str(earlier[-1])}."
        ) from error


def newest_intact(
    directory: Path, steps: list[int], like: T, mesh: Mesh | None, base: Base
) -> tuple[T, Manifest]:
    """All those after the one that it gives are corrupt."""
    for before, step in zip(steps[-2::-1], steps[::-1], strict=False):
        try:
            return _restore_step(directory, step, like, mesh, base)
        except CorruptError as error:
            warn(f"{error} Falling back to step {before}.", stacklevel=4)
    return _restore_step(directory, steps[0], like, mesh, base)


def _restore_step(
    directory: Path, step: int, like: T, mesh: Mesh | None, base: Base
) -> tuple[T, Manifest]:
    folder = directory / str(step)
    if (found := Manifest.read(folder).step) != step:
        raise UsageError(f"{folder} is a copy of the checkpoint of step {found}. Move it away.")
    return _restore(folder, like, mesh, base)


def _restore(folder: Path, like: T, mesh: Mesh | None, base: Base) -> tuple[T, Manifest]:
    manifest = Manifest.read(folder)
    entries = manifest.fitting(like, folder)
    wanted, here = named_arrays(like), jnp.zeros(()).sharding
    shardings: list[Any] = [getattr(x, "sharding", None) or here for x in wanted.values()]
    if mesh is not None:
        shardings = array_shardings(like, mesh, warn=True)
    places = dict(zip(wanted, shardings, strict=True))
    targets = {
        entry["name"]: jax.ShapeDtypeStruct(
            entry["shape"], jnp.dtype(entry["dtype"]), sharding=places[path]
        )
        for path, entry in entries.items()
        if "in_base" not in entry
    }
    lacked = {path: entry for path, entry in entries.items() if "in_base" in entry}
    from_base = base(lacked) if lacked else {}
    found = _read(folder, {name: x for name, x in targets.items() if x.size})

    def restored(path: str, old: Any) -> Any:
        if (entry := entries.get(path)) is None:  # optimizer state that an older format lacked
            is_real = isinstance(old, jax.Array) and not old.is_deleted()
            first = jnp.copy(old) if is_real else jnp.zeros(old.shape, old.dtype)
            return jax.device_put(first, places[path])
        if path in lacked:
            x = _unchanged(from_base.get(path), entry, folder)
            return x if x.sharding == places[path] else jax.device_put(x, places[path])
        target = targets[entry["name"]]
        x = found[entry["name"]] if target.size else jnp.zeros_like(target, device=target.sharding)
        if checksum(x) != entry["checksum"]:
            raise CorruptError(f"The checkpoint {folder} is corrupt: {path} fails its checksum.")
        if is_key(old):
            return jax.random.wrap_key_data(x, impl=entry.get("key"))
        return x.astype(jnp.promote_types(x.dtype, jax.dtypes.canonicalize_dtype(old.dtype)))

    if renewed := [p for p in wanted if p not in entries and is_stacked_state(p, like.model)]:  # type: ignore[attr-defined]
        warn(
            f"In {folder}, the optimizer took each Stack for one array. It now takes the layers "
            f"one by one, so {first_few(renewed, 2)} start anew.",
            stacklevel=5,
        )
    if lacking := named_numbers(like).keys() - manifest.numbers.keys():
        warn(
            f"{folder} has no {first_few(sorted(lacking))}, so the value in `like` is kept. "
            "Checkpoints of format 1 hold no Python numbers.",
            stacklevel=5,
        )
    tree = with_arrays(like, [restored(path, old) for path, old in wanted.items()])
    return with_numbers(tree, manifest.numbers), manifest


def _unchanged(x: Any, entry: dict[str, Any], folder: Path) -> Any:
    if x is None or list(x.shape) != entry["shape"] or checksum(x) != entry["checksum"]:
        raise UsageError(
            f"The base model has changed since {folder} was saved: its {entry['in_base']} is not "
            "the same. The checkpoint holds only what was trained, so put the old base back."
        )
    return x


def _read(folder: Path, targets: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    ocp = orbax()
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        how = ocp.checkpoint_utils.construct_restore_args(targets)
        try:
            with arrays_of(folder) as arrays:
                wanted = ocp.args.PyTreeRestore(targets, how, partial_restore=True)
                return checkpointer.restore(arrays, args=wanted)
        except Exception as error:  # damage shows as any kind of error
            if isinstance(error, MemoryError) or re.search(_NOT_DAMAGE, str(error)):
                raise
            check_readable(folder)
            reason = re.split(r"\n| See full", str(error))[0][:160]
            raise CorruptError(f"The checkpoint {folder} is corrupt ({reason}).") from error
