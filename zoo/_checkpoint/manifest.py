"""The description of a checkpoint's arrays, stored beside them."""

import dataclasses
import hashlib
import json
import math
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
from jaxtyping import PyTree

from zoo._base import MALFORMED, UsageError, interpreting
from zoo._checkpoint.older import changed_since, is_stacked_state
from zoo._sharding import is_key, parts_of, path_name, weights_in
from zoo.lora import Adapted

FORMAT = 3
_HALF = ("bfloat16", "float16")


class CorruptError(UsageError):
    """A checkpoint's contents are not what was saved."""


class Shared(NamedTuple):
    """An array of a base model, which a checkpoint can refer to."""

    path: str
    checksum: int


@runtime_checkable
class _HasTrainState(Protocol):
    model: Any
    opt_state: Any
    step: Any
    key: Any
    model_state: Any


def is_train_state(tree: PyTree) -> bool:
    return isinstance(tree, _HasTrainState)


def _as_state(tree: PyTree) -> PyTree:
    return tree if is_train_state(tree) else {"model": tree}


def named_arrays(tree: PyTree) -> dict[str, Any]:
    """By their paths in a TrainState, also for a model alone."""
    leaves = weights_in(_as_state(tree))
    if len(named := {leaf.path: leaf.value for leaf in leaves}) < len(leaves):
        raise UsageError("Two arrays have the same dotted path. Keep dots out of dictionary keys.")
    return named


def named_numbers(tree: PyTree) -> dict[str, Any]:
    """The Python numbers and strings, by the same paths.

    Dropout's rate and the `inference` switches say how a model is run, not what it has learned.
    """

    def is_dropout(node: Any) -> bool:
        return isinstance(node, eqx.nn.Dropout)

    leaves = jax.tree.leaves_with_path(_as_state(tree), is_leaf=is_dropout)
    return {
        path_name(keys): x
        for keys, x in leaves
        if type(x) in (bool, int, float, str) and keys[-1] != jax.tree_util.GetAttrKey("inference")
    }


def adapter_scales(tree: PyTree) -> dict[str, float]:
    """They are static, so a checkpoint can only compare them."""
    adapters = parts_of(tree.model if is_train_state(tree) else tree, Adapted)
    return {
        ".".join(filter(None, ("model", path, "scale"))): float(adapter.scale)
        for path, adapter in adapters.items()
    }


def static_settings(tree: PyTree) -> dict[str, Any]:
    held_in = getattr(tree, "held_in", None) if is_train_state(tree) else None
    return adapter_scales(tree) | ({} if held_in is None else {"held_in": held_in})


def with_numbers(tree: PyTree, numbers: dict[str, Any]) -> PyTree:
    wanted = named_numbers(tree).keys() & numbers.keys()
    new = jax.tree.map_with_path(
        lambda keys, x: numbers[path_name(keys)] if path_name(keys) in wanted else x,
        _as_state(tree),
    )
    return new if is_train_state(tree) else new["model"]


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
    """`arrays` has each path's `name` in Orbax, `shape`, `dtype` and `checksum`.

    One with `in_base` is not stored: it is the array at that path in its run's base model.
    """

    step: int
    arrays: dict[str, dict[str, Any]]
    progress: dict[str, Any]  # what `fit` needs to go on: the position in the data, running sums
    numbers: dict[str, Any] = dataclasses.field(default_factory=dict)  # from format 2 on
    format: int = FORMAT

    def to_json(self) -> dict[str, Any]:
        body = dataclasses.asdict(self)
        return {**body, "sha256": _digest(body)}

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            body = json.loads((folder / "manifest" / "metadata").read_bytes())
            intact = body.pop("sha256") == _digest(body)
        except (FileNotFoundError, *MALFORMED):
            intact = False
        if not intact:
            raise CorruptError(f"The checkpoint {folder} is corrupt: its manifest is damaged.")
        with interpreting(f"The manifest of {folder}"):
            if (found := body["format"]) > FORMAT:
                raise UsageError(
                    f"{folder} has format {found}, and this zoo reads {FORMAT}. Upgrade zoo."
                )
            return cls(**body)

    def fitting(self, like: PyTree, folder: Path) -> dict[str, dict[str, Any]]:
        """The entries for the arrays of `like`. Only optimizer state of older formats may lack."""
        wanted, whole = named_arrays(like), is_train_state(like)
        if whole and "step" not in self.arrays:
            raise UsageError(f"{folder} holds a model alone. Load it with like=state.model.")
        stored = [path for path in self.arrays if whole or path.split(".")[0] == "model"]
        changes, entries = changed_since(self.format, _as_state(like)), {}
        for path, x in wanted.items():
            entry, x = self.arrays.get(path), raw(x)
            if path in changes.renewed and (entry is None or tuple(entry["shape"]) != x.shape):
                continue
            if entry is None:
                raise UsageError(
                    f"{folder} has no {path}. Was it saved from another model or optimizer?"
                )
            dtype = jax.dtypes.canonicalize_dtype(x.dtype).name
            if path in changes.widened and entry["dtype"] in _HALF:
                dtype = entry["dtype"]
            if not whole and dtype in _HALF and self.was_trained_wide(path):
                dtype = entry["dtype"]
            for what, saved, given in (
                ("shape", tuple(entry["shape"]), x.shape),
                ("dtype", entry["dtype"], dtype),
            ):
                if saved != given:
                    raise UsageError(
                        f"{path} has {what} {saved} in {folder}, but {given} in `like`. "
                        "Build the model as it was built for saving."
                    )
            entries[path] = entry
        if whole and self.format <= 2:
            stored = [path for path in stored if not is_stacked_state(path, like.model)]
        if unwanted := [path for path in stored if path not in wanted]:
            raise UsageError(f"{folder} has {unwanted[0]}, which `like` lacks.")
        for path, given in adapter_scales(like).items():
            if not math.isclose(saved := self.numbers.get(path, given), given):
                rank = wanted[path.removesuffix("scale") + "a"].shape[-2]
                raise UsageError(
                    f"The adapters in {folder} were trained with alpha={saved * rank:g}, but "
                    f"{path.removesuffix('.scale')} in `like` has {given * rank:g}. Give "
                    "zoo.lora.apply the alpha that was trained with."
                )
        return entries

    def was_trained_wide(self, path: str) -> bool:
        """Whether it is a float32 copy, of a model that the Trainer got in half precision."""
        return "held_in" in self.numbers and self.arrays[path]["dtype"] == "float32"


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
