"""Orbax, and the TensorStore files in which it keeps arrays."""

import asyncio
import concurrent.futures
import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo._errors import without_orbax_deprecations
from zoo._storage import forget_listings, in_bucket, path_of, readable

COMMITTED = "commit_success.txt"
UNFINISHED = ".orbax-checkpoint-tmp"  # ends a local folder's name while Orbax writes into it
_INDEX = "manifest.ocdbt"


def orbax() -> Any:
    with without_orbax_deprecations():
        import orbax.checkpoint

    return orbax.checkpoint


@contextlib.contextmanager
def plainly_named(folder: Path) -> Iterator[Path]:
    """The folder, or a link to it that Orbax cannot misread.

    Orbax takes a square bracket in a path for a glob and a backslash for a slash, and TensorStore
    refuses some names.
    """
    if in_bucket(folder) or not re.search(r"[\[*?\\\ud800-\udfff]|__lock|gs:", str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="zoo-") as links:
        link = Path(links, "checkpoints")
        link.symlink_to(folder)
        yield link


def committed_as(checkpoint: Path) -> str | None:
    """The path that Orbax was given for it, if it has noted that."""
    try:
        note = (checkpoint / COMMITTED).read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return None
    return note.partition("successful to ")[2].strip() or None


def check_stored(folder: Path, shapes: Mapping[str, Sequence[int]]) -> None:
    """Raises unless a reader finds every piece of every array, whichever host wrote it."""
    import tensorstore

    base = {"driver": "file", "path": f"{folder}/"}
    if in_bucket(folder):
        bucket, _, path = str(folder).removeprefix("gs://").partition("/")
        base = {"driver": "gcs", "bucket": bucket, "path": f"{path}/"}
    store = {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#ocdbt"}
    context = orbax().type_handlers.get_ts_context()  # which caches the index
    for name, shape in shapes.items():
        spec = {"driver": "zarr", "kvstore": store, "path": name}
        array = tensorstore.open(spec, read=True, context=context).result()
        pieces = array.storage_statistics(query_fully_stored=True).result()
        if array.shape != tuple(shape) or not pieces.fully_stored:
            raise OSError("a part of an array is not there after it was written")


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
