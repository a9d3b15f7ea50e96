"""Starting from an earlier run, or from an adapter, as if it were a checkpoint."""

import tempfile
from pathlib import Path

import jax

from zoo._base import Repository, UsageError, absolute, scratch
from zoo._runs.directory import enclosing_run
from zoo._runs.export import export_run
from zoo._runs.trained import Trained
from zoo._sharding import mesh_from


def _written_out(name: str, trust_code: bool) -> str:
    if jax.process_count() > 1:
        raise UsageError(
            f"Several hosts cannot start from {name} directly. Write it as a whole model with "
            "`zoo export`, and start from that."
        )
    folder = Path(tempfile.mkdtemp(prefix="base-", dir=scratch().name))
    export_run(Trained(name, mesh_from({}), trust_code=trust_code), str(folder), "float32", False)
    return str(folder)


def as_checkpoint(name: str, trust_code: bool) -> str:
    """`name` itself if it is a whole checkpoint, or else a temporary one made of it."""
    if enclosing_run(path := absolute(name)) is not None:
        return _written_out(str(path), trust_code)
    return _written_out(name, trust_code) if Repository(name).is_adapter else name


def is_temporary(name: str) -> bool:
    return Path(name).is_relative_to(scratch().name)
