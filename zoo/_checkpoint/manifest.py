"""The description of a checkpoint's arrays, stored beside them."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import jax
from jaxtyping import PyTree

from zoo._errors import UsageError
from zoo._sharding.annotations import weights_in
from zoo._sharding.placement import is_key

FORMAT = 1


class CorruptError(UsageError):
    """A checkpoint's contents are not what was saved."""


@runtime_checkable
class _HasTrainState(Protocol):
    model: Any
    opt_state: Any
    step: Any
    key: Any
    model_state: Any


def is_train_state(tree: PyTree) -> bool:
    return isinstance(tree, _HasTrainState)


def named_arrays(tree: PyTree) -> dict[str, Any]:
    """By their paths in a TrainState, also for a model alone."""
    leaves = weights_in(tree if is_train_state(tree) else {"model": tree})
    if len(named := {leaf.path: leaf.value for leaf in leaves}) < len(leaves):
        raise UsageError("Two arrays have the same dotted path. Keep dots out of dictionary keys.")
    return named


def raw(x: Any) -> Any:
    """A random key as its data, and any other array as it is."""
    if not is_key(x):
        return x
    return (
        jax.random.key_data(x)
        if isinstance(x, jax.Array)
        else jax.eval_shape(jax.random.key_data, x)
    )


@dataclasses.dataclass(frozen=True)
class Manifest:
    """`arrays` has each path's `name` in Orbax, `shape`, `dtype` and `checksum`."""

    step: int
    arrays: dict[str, dict[str, Any]]
    progress: dict[str, Any]  # what `fit` needs to go on: the position in the data, running sums

    def to_json(self) -> dict[str, Any]:
        body = {"format": FORMAT, **dataclasses.asdict(self)}
        return {**body, "sha256": _digest(body)}

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            body = json.loads((folder / "manifest" / "metadata").read_bytes())
            intact = body.pop("sha256") == _digest(body)
        except (FileNotFoundError, ValueError, KeyError, AttributeError, TypeError):
            intact = False
        if not intact:
            raise CorruptError(f"The checkpoint {folder} is corrupt: its manifest is damaged.")
        if (found := body.pop("format")) > FORMAT:
            raise UsageError(
                f"{folder} has format {found}, and this zoo reads {FORMAT}. Upgrade zoo."
            )
        return cls(**body)

    def check_fits(self, like: PyTree, folder: Path) -> None:
        wanted, whole = named_arrays(like), is_train_state(like)
        if whole and "step" not in self.arrays:
            raise UsageError(f"{folder} holds a model alone. Load it with like=state.model.")
        stored = [path for path in self.arrays if whole or path.split(".")[0] == "model"]
        for path, x in wanted.items():
            if path not in self.arrays:
                raise UsageError(
                    f"{folder} has no {path}. Was it saved from another model or optimizer?"
                )
            entry, x = self.arrays[path], raw(x)
            dtype = jax.dtypes.canonicalize_dtype(x.dtype).name
            for what, saved, given in (
                ("shape", tuple(entry["shape"]), x.shape),
                ("dtype", entry["dtype"], dtype),
            ):
                if saved != given:
                    raise UsageError(
                        f"{path} has {what} {saved} in {folder}, but {given} in `like`. "
                        "Build the model as it was built for saving."
                    )
        if unwanted := [path for path in stored if path not in wanted]:
            raise UsageError(f"{folder} has {unwanted[0]}, which `like` lacks.")


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
