"""What earlier releases stored differently, in checkpoints and in run.json."""

import asyncio
import concurrent.futures
import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from zoo._base import forget_listings, path_of, read_text, readable
from zoo._checkpoint.backend import UNFINISHED, committed_as, orbax, plainly_named
from zoo._sharding import parts_of, to_host, weights_in
from zoo.lora import Adapted
from zoo.nn import new_layers

_INDEX = "manifest.ocdbt"


def upgraded_record(record: dict[str, Any], run: Path) -> dict[str, Any]:
    """Where run.json names no task, its other fields choose one. They do not show a chat."""
    record = {"read_special_tokens": True} | record  # as every run did that does not say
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


def changed_since_format_1(state: PyTree) -> tuple[set[str], set[str]]:
    """The paths that format 1 may hold in half precision, and those that it may lack.

    There, adapters had their base's precision, and `lora.trainable` left a new head out, which
    therefore had no optimizer state.
    """
    model = state["model"] if isinstance(state, dict) else state.model
    adapters = {f"{path}.{name}".lstrip(".") for path in parts_of(model, Adapted) for name in "ab"}
    heads = {f"{path}.{name}" for path in new_layers(model) for name in ("weight", "bias")}
    leaves = weights_in(state)
    widened = {f"model.{path}" for path in adapters}
    widened |= {leaf.path for leaf in leaves if leaf.follows in adapters}
    return widened, {leaf.path for leaf in leaves if adapters and leaf.follows in heads}


def has_first_values(weights: list[Array], progress: Mapping[str, Any]) -> bool:
    """Early in format 2, a run knew its start by each array's first value; before, not at all."""
    if (saved := progress.get("initial")) is None:
        return True
    own = to_host(_first_values(weights))
    return len(saved) == len(own) and np.allclose(saved, own, 1e-2, 1e-6, equal_nan=True)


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
