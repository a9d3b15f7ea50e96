"""A base model without its weights, so that a run whose checkpoints are whole outlives its base."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.sharding import Mesh

from zoo import lora
from zoo._base import Repository, UsageError, in_bucket, interpreting, readable, scratch, staged
from zoo._checkpoint import CorruptError, Manifest, steps_in
from zoo._pretrained import (
    CONFIG,
    GENERATION,
    PREPARING_INPUT,
    Settings,
    Tensors,
    entries,
    settings_files,
    skeleton,
    weight_files,
)
from zoo._runs.base import Base
from zoo._runs.description import is_known, model_from
from zoo._runs.directory import RunDirectory
from zoo._sharding import array_shardings, arrays_in, with_arrays
from zoo.data import EMBEDDING_FILES, PROCESSOR
from zoo.models import Layout, family_of
from zoo.nn import quantize, store_statistics

_KEPT = "base-settings"  # the folder in a run
_NAMES = "tensor_names.json"  # which say what heads a checkpoint has


def keep_settings(run: RunDirectory, base: Base, layout: Layout) -> None:
    """Copies all that the recipe has read of a checkpoint, but for the weights."""
    repository, kept = Repository(base.location(run.path), base.revision), run.path / _KEPT
    names = sorted(Tensors(repository).found)
    with staged(kept, CONFIG) as (folder, plan):
        plan.deleted = [
            CONFIG,
            GENERATION,
            *PREPARING_INPUT,
            *EMBEDDING_FILES,
            _NAMES,
        ]  # of a start that failed
        for name in (CONFIG, GENERATION, *PREPARING_INPUT, *EMBEDDING_FILES):
            if (file := repository.find_if_fetched(name)) is not None:
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, folder / name)
        (folder / _NAMES).write_text(json.dumps({"names": names, "layout": layout._asdict()}))


def stand_in_for_base(run: RunDirectory) -> str | None:
    """A folder to use as the base, if that is gone or is another model now, and is not needed."""
    base = run.base() if run.is_run else None
    if base is None or not _has_whole_checkpoints(run):
        return None
    kept = run.path / _KEPT if (run.path / _KEPT / CONFIG).exists() else None
    try:
        repository = Repository(base.location(run.path), base.revision)
        config = repository.json(CONFIG)
        if repository.local and not in_bucket(repository.name):  # others would be fetched
            weight_files(repository)
        if kept is None or config == Repository(kept).json(CONFIG):
            return None
    except UsageError:
        pass
    return _from_the_record(run) if kept is None else str(kept)


def is_stand_in(name: str) -> bool:
    return Repository(name).local and Repository(name).find(_NAMES) is not None


def blank_model(
    name: str, mesh: Mesh, dtype: Any = None, bits: int | None = None, **options: Any
) -> Any:
    """As `from_pretrained` would give it, with zeros for a checkpoint to replace."""
    repository = Repository(name)
    options.pop("revision", None)
    settings = Settings(repository, options)
    with interpreting(f"{_NAMES} in {name}"):
        names = set(repository.json(_NAMES)["names"])
        settings.layout = Layout(**repository.json(_NAMES).get("layout", {}))
    model = skeleton(settings.family, settings.config(names), dtype)
    model = quantize(model, bits) if bits else model
    places = zip(arrays_in(model), array_shardings(model, mesh), strict=True)
    zeros = [jnp.zeros(x.shape, x.dtype, device=place) for x, place in places]
    return store_statistics(with_arrays(model, zeros))


def _has_whole_checkpoints(run: RunDirectory) -> bool:
    for step in reversed(steps_in(run.checkpoints)):
        try:
            arrays = Manifest.read(run.checkpoints / str(step)).arrays
        except CorruptError:
            continue
        return not any("in_base" in entry for entry in arrays.values())
    return False


def _from_the_record(run: RunDirectory) -> str | None:
    """An early run of format 2 kept no settings. Its own model has the same layers, or more."""
    record = run.record()
    if record["model"] is None or not is_known(record["model"]):
        return None
    model = eqx.filter_eval_shape(
        lora.merge, model_from(record["model"], str(run.path / "run.json"))
    )
    if (family := family_of(model)) is None:
        return None
    names = [name for entry in entries(model, family) for _, name in entry.pieces()]
    files = settings_files(family, model.config)
    files[_NAMES] = {"names": [name.removeprefix(family.prefix) for name in names]}
    folder = Path(tempfile.mkdtemp(dir=scratch().name))
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        if (run.path / name).exists():
            shutil.copyfile(readable(run.path / name), folder / name)
    if processor := (record["images"] or {}).get("settings"):
        (folder / PROCESSOR).write_text(processor)
    return str(folder)
