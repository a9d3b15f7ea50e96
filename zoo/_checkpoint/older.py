"""What earlier releases stored differently, in checkpoints and in run.json."""

import asyncio
import concurrent.futures
import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from zoo._base import forget_listings, path_of, read_text, readable
from zoo._checkpoint.backend import UNFINISHED, committed_as, orbax, plainly_named
from zoo._sharding import parts_of, to_host, weights_in
from zoo.lora import Adapted
from zoo.nn import Stack, new_layers

_INDEX = "manifest.ocdbt"


def upgraded_record(record: dict[str, Any], run: Path) -> dict[str, Any]:
    """Where run.json names no task, its other fields choose one. They do not show a chat.

    Under "implied" are the values that flags had before they existed, or had another default.
    """
    record = {"read_special_tokens": True} | record  # as every run did that does not say
    implied = {"read_special_tokens": True} if record["read_special_tokens"] else {}
    if record["format"] <= 2 and record["config"].get("lora_rank"):
        implied |= {"lora_targets": ("**.attention.*",), "lora_tokens": False}  # type: ignore[dict-item]
    if record["format"] <= 2 and record["config"].get("length") == 256:
        implied |= {"length": 256}  # type: ignore[dict-item]
    record["implied"] = implied
    if record["task"] is None and (run / "tokenizer.json").exists():
        own = run / "recipe.py"
        if record["recipe"] == "chat" or (
            own.is_file() and "data.conversations(" in read_text(own)
        ):
            record["task"] = "chat"
    return record


def base_named_by(record: Mapping[str, Any]) -> str | None:
    """All that format 1 says of a run's base."""
    return record["config"].get("pretrained")


class Changes(NamedTuple):
    """The paths at which a checkpoint may differ from today's state."""

    widened: set[str]  # it may hold them in half precision
    renewed: set[str]  # of optimizer state that it may lack, or hold in another form


def changed_since(format: int, state: PyTree) -> Changes:
    """Format 2 trained weights in half precision as they were, and a Stack as one array.

    In format 1, adapters also had their base's precision, and `lora.trainable` left a new head out,
    which therefore had no optimizer state.
    """
    model, leaves = state["model"] if isinstance(state, dict) else state.model, weights_in(state)
    widened, renewed = set(), set()
    if format <= 2 and not isinstance(state, dict):
        widened |= {leaf.path for leaf in leaves if state.held_in is not None}
        renewed |= {leaf.path for leaf in leaves if is_stacked_state(leaf.path, model)}
    if format == 1:
        adapters = {f"{path}.{x}".lstrip(".") for path in parts_of(model, Adapted) for x in "ab"}
        heads = {f"{path}.{name}" for path in new_layers(model) for name in ("weight", "bias")}
        widened |= {f"model.{path}" for path in adapters}
        widened |= {leaf.path for leaf in leaves if leaf.follows in adapters}
        renewed |= {leaf.path for leaf in leaves if adapters and leaf.follows in heads}
    return Changes(widened, renewed)


def is_stacked_state(path: str, model: PyTree) -> bool:
    """Whether it is the path of optimizer state for a Stack."""
    stacks = (f".{name}.layers.".replace("..", ".") for name in parts_of(model, Stack))
    return path.startswith("opt_state.") and any(stack in path for stack in stacks)


def started_as_zeros(model: PyTree) -> list[bool]:
    """For each float array: whether it is of a new layer, which up to format 2 began as zeros."""
    layers = tuple(f"{path}." for path in new_layers(model))
    floats = [leaf for leaf in weights_in(model) if eqx.is_inexact_array(leaf.value)]
    return [leaf.path.startswith(layers) for leaf in floats if leaf.value.size]


def has_first_values(weights: list[Array], progress: Mapping[str, Any], free: list[bool]) -> bool:
    """Early in format 2, a run knew its start by each array's first value; before, not at all."""
    if (saved := progress.get("initial")) is None:
        return True
    own = to_host(_first_values(weights))
    if len(saved) != len(own):
        return False
    return bool((np.isclose(saved, own, 1e-2, 1e-6, equal_nan=True) | free).all())


@jax.jit
def _first_values(arrays: list[Array]) -> Array:
    return jnp.stack([x[(0,) * x.ndim].real.astype(jnp.float32) for x in arrays])


@contextlib.contextmanager
def arrays_of(checkpoint: Path) -> Iterator[Path]:
    """The folder from which Orbax can read a checkpoint's arrays.

    Each host writes a store of its own, and Orbax then makes one index of them all. Format 1 and
    2 checkpoints under a path that it misread lack that. They get one in a temporary folder.
    """
    forget_listings(checkpoint)
    arrays = checkpoint / "arrays"
    stores = [] if (arrays / _INDEX).exists() else _stores_of_hosts(checkpoint)
    if not stores:
        with plainly_named(arrays) as folder:
            yield folder
        return
    handlers = orbax().type_handlers
    with tempfile.TemporaryDirectory(prefix="zoo-") as links:
        from etils import epath

        for path in (arrays / "_METADATA", *stores):
            Path(links, path.name).symlink_to(readable(path))
        merge = handlers.merge_ocdbt_per_process_files
        _run(merge(epath.Path(links), handlers.get_ts_context(), use_zarr3=False))
        yield Path(links)


def _stores_of_hosts(checkpoint: Path) -> list[Path]:
    """In the checkpoint, or where its path leads with slashes in the place of backslashes."""
    names = [str(checkpoint), committed_as(checkpoint) or ""]  # it may have moved since
    misread = [name.replace("\\", "/") for name in names if "\\" in name]
    astray = [path_of(name + UNFINISHED) / f"arrays{UNFINISHED}" for name in misread]
    for folder in (checkpoint / "arrays", *astray):
        found = folder.iterdir() if folder.is_dir() else ()
        if stores := [path for path in found if path.name.startswith("ocdbt.process_")]:
            return stores
    return []


def _run(coroutine: Any) -> None:
    """In a thread, since a notebook's own has an event loop already."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, coroutine).result()
