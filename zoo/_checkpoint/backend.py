"""Orbax, and the TensorStore files in which it keeps arrays."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo._base import in_bucket, without_orbax_deprecations

COMMITTED = "commit_success.txt"
UNFINISHED = ".orbax-checkpoint-tmp"  # ends a local folder's name while Orbax writes into it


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
