"""Exporting checkpoints."""

import collections
import inspect
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from zoo import lora
from zoo._errors import UsageError, first_few
from zoo._inspection import inherits
from zoo._pretrained.files import INDEX, WEIGHTS
from zoo._pretrained.load import skeleton
from zoo._pretrained.settings import CONFIG, GENERATION, settings_files
from zoo._pretrained.table import Entry, entries
from zoo._sharding.annotations import parts_of
from zoo._sharding.hosts import on_first_host
from zoo._sharding.placement import to_host
from zoo._storage import local_path
from zoo.models._family import Family
from zoo.models._registry import family_of


def save_pretrained(
    model: Any, directory: str | os.PathLike[str], *, max_file_bytes: int = 5 * 10**9
) -> None:
    """Writes `config.json` and safetensors files that transformers loads. Adapters are merged.

    A checkpoint already there is replaced once the new one is complete. With several hosts,
    each makes the call and the first one writes.

    Args:
        model: of a registered family, on any mesh.
        directory: the folder to write into.
        max_file_bytes: larger checkpoints are cut into several files.
    """
    family = family_of(model)
    if family is None:
        raise UsageError(
            f"{type(model).__name__} has no Hugging Face form. Use zoo.save_checkpoint, which "
            "takes any model, or give it one with zoo.models.register_family."
        )
    directory, model = local_path(directory), lora.merge(model)
    table = entries(model, family)
    files = settings_files(family, model.config)
    files[CONFIG]["torch_dtype"] = next(
        e.leaf.value.dtype.name for e in table if not e.leaf.is_state
    )
    _check(model, table, files[CONFIG], family)
    groups = _groups(_tensors(table, family), max_file_bytes)
    if jax.process_index() != 0:
        for _ in groups:  # the first host needs the others' shards
            pass
    on_first_host(lambda: _replace(directory, groups, files))


def _replace(directory: Path, groups: Iterator[dict[str, Any]], files: dict[str, Any]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory) as partial:
        _write(groups, Path(partial))
        for name, contents in files.items():
            (Path(partial) / name).write_text(json.dumps(contents, indent=2) + "\n")
        for path in Path(partial).glob("*.safetensors"):  # which only their owner could read
            shutil.copymode(Path(partial) / CONFIG, path)
        stale = {
            *directory.glob("model-*-of-*.safetensors"),
            directory / WEIGHTS,
            directory / INDEX,
            directory / GENERATION,
        }
        written = {path.replace(directory / path.name) for path in sorted(Path(partial).iterdir())}
    for path in stale - written:
        path.unlink(missing_ok=True)


def _check(model: Any, table: list[Entry], stored: dict[str, Any], family: Family) -> None:
    """Reads back the config that we are about to write, and compares the model it describes."""

    def shapes(table: list[Entry]) -> set[tuple[str, tuple[int, ...]]]:
        return {(entry.leaf.path, entry.leaf.shape) for entry in table}

    names = {entry.stored.name.removeprefix(family.prefix) for entry in table}
    read = family.read_config(json.loads(json.dumps(stored)), names)
    described = skeleton(family, read)
    if different := shapes(table) ^ shapes(entries(described, family)):
        raise UsageError(
            f"{min(different)[0]} does not fit a {stored['model_type']} checkpoint with this "
            "model's config. Either transformers has no such combination of options, or a layer "
            "was replaced: build the model from a config that describes it."
        )
    if changed := list(_with_other_code(model, described, "")):
        warnings.warn(
            f"The code of {first_few(changed)} is not that of a {family.model.__name__}. Only "
            "weights are exported, so the checkpoint may compute something else than this model.",
            stacklevel=3,
        )


def _with_other_code(part: Any, described: Any, path: str) -> Iterator[str]:
    """The paths of the modules that override a method of the class that the config describes."""
    methods = inspect.getmembers_static(type(described), inspect.isfunction)
    names = [name for name, _ in methods if name == "__call__" or not name.startswith("__")]
    if not inherits(part, type(described), *names):
        yield path or "the model"
        return
    own = parts_of(vars(part), eqx.Module)
    for name, child in parts_of(vars(described), eqx.Module).items():
        yield from _with_other_code(own.get(name), child, f"{path}.{name}".lstrip("."))


def _tensors(table: list[Entry], family: Family) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor, as soon as all the weights that it fuses are in it."""
    waiting = collections.Counter(name for entry in table for _, name in entry.pieces())
    fused: dict[str, np.ndarray] = {}
    for entry in table:
        whole = to_host(entry.leaf.value)
        if not whole.shape:
            yield entry.name(()), whole
            continue
        for at, name in entry.pieces():
            # Copied into place: safetensors would silently scramble a transposed view.
            tensor = fused.setdefault(name, np.zeros(entry.stored_shape, whole.dtype))
            for where, part in entry.locate(tuple(slice(0, n) for n in entry.shape), whole[at]):
                tensor[where] = part
            waiting[name] -= 1
            if not waiting[name]:
                yield name, fused.pop(name)
    yield from family.constants(list(waiting)).items()


def _groups(tensors: Iterator[tuple[str, np.ndarray]], limit: float) -> Iterator[dict[str, Any]]:
    group: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        if group and size + tensor.nbytes > limit:
            yield group
            group, size = {}, 0
        group[name], size = tensor, size + tensor.nbytes
    yield group


def _write(groups: Iterator[dict[str, np.ndarray]], folder: Path) -> None:
    from safetensors.numpy import save_file

    contents, total = [], 0
    for i, group in enumerate(groups):
        save_file(group, folder / str(i), metadata={"format": "pt"})
        contents.append(list(group))
        total += sum(tensor.nbytes for tensor in group.values())
    if (count := len(contents)) == 1:
        (folder / "0").rename(folder / WEIGHTS)
        return
    files: dict[str, str] = {}
    for i, names in enumerate(contents):
        file = f"model-{i + 1:05}-of-{count:05}.safetensors"
        (folder / str(i)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
