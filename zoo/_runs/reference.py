"""What a recipe computes once, of the model before training: its `reference`."""

import dataclasses
import io
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from zoo._base import UsageError, readable, write_whole
from zoo._kernels import in_precision, is_half, with_rounded_products
from zoo._sharding import on_first_host
from zoo._tasks import Loaded
from zoo.data import Batches, WithFields, fingerprint_of

Reference = Callable[[Any, Any], Mapping[str, Any]]
_FINGERPRINT = "zoo: fingerprint"


@eqx.filter_jit
def _fields(model: PyTree, state: None, batch: PyTree, reference: Reference, dtype: Any) -> Any:
    """In the precision of the steps, so that the first of them finds the same numbers."""
    if dtype is not None:
        model = in_precision(model, dtype)
    if is_half(dtype):
        return with_rounded_products(lambda: reference(model, batch), dtype)
    return reference(model, batch)


def reference_fields(
    reference: Reference, model: PyTree, batch: PyTree, mesh: Mesh, dtype: Any
) -> dict[str, np.ndarray]:
    loaded = Loaded("", eqx.nn.inference_mode(model), None, mesh)
    return dict(loaded.run(_fields, batch, reference, dtype))


def with_reference(
    batches: Iterable[PyTree],
    compute: Callable[[PyTree], Mapping[str, np.ndarray]] | None,
    file: Path,
    is_begun: bool,
) -> Batches:
    """Batches with their further fields. `compute` is None if the initial model is gone."""
    if not isinstance(batches, Batches):
        raise UsageError("A Recipe with a reference needs batches from zoo.data.batches.")
    fingerprint = np.array([len(batches.source), fingerprint_of(batches.source) or 0])
    fields = _kept_in(file) if is_begun else {}
    if not np.array_equal(fields.pop(_FINGERPRINT, None), fingerprint):  # type: ignore[arg-type]
        if compute is None:
            raise UsageError(
                f"{file} is lost, or is for other data, and the run's base is gone. If that has "
                'moved, correct the name under "base" in its run.json.'
            )
        is_new = not fields  # what is kept for other data stays, since that run may yet go on
        in_order = dataclasses.replace(batches, shuffle=False, epochs=1, drop_remainder=False)
        parts = list(map(compute, in_order))
        fields = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if is_new:
            on_first_host(lambda: _keep(file, fields | {_FINGERPRINT: fingerprint}))
    return dataclasses.replace(batches, source=WithFields(batches.source, fields))


def _kept_in(file: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(readable(file)) as kept:
            return dict(kept)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, UsageError):
        return {}


def _keep(file: Path, fields: dict[str, Any]) -> None:
    np.savez(contents := io.BytesIO(), **fields)
    write_whole(file, contents.getvalue())
