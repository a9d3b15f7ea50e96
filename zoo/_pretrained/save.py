"""Exporting checkpoints."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo import lora
from zoo._errors import UsageError
from zoo._pretrained.files import INDEX, WEIGHTS
from zoo._pretrained.load import skeleton
from zoo._pretrained.table import Entry, entries
from zoo._sharding.hosts import on_first_host
from zoo._sharding.placement import to_host
from zoo.models._family import Family
from zoo.models._registry import FAMILIES


def save_pretrained(
    model: Any, directory: str | os.PathLike[str], *, max_file_bytes: int = 5 * 10**9
) -> None:
    """Writes `config.json` and safetensors files that transformers loads. Adapters are merged.

    A checkpoint already there is replaced once the new one is complete. With several hosts,
    each makes the call and the first one writes.
    """
    family = next((family for family in FAMILIES if isinstance(model, family.model)), None)
    if family is None:
        raise UsageError(
            f"{type(model).__name__} has no Hugging Face form. Use zoo.save_checkpoint, which "
            "takes any model."
        )
    model = lora.merge(model)
    table = entries(model, family)
    stored = family.write_config(model.config) | {"torch_dtype": table[0].leaf.value.dtype.name}
    _check(table, stored, family, model.config)
    groups = _groups(_tensors(table), max_file_bytes)
    if jax.process_index() != 0:
        for _ in groups:  # the first host needs the others' shards
            pass
    on_first_host(lambda: _replace(Path(directory).expanduser(), groups, stored))


def _replace(directory: Path, groups: Iterator[dict[str, Any]], stored: dict[str, Any]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory) as partial:
        _write(groups, Path(partial))
        (Path(partial) / "config.json").write_text(json.dumps(stored, indent=2) + "\n")
        for path in Path(partial).glob("*.safetensors"):  # which only their owner could read
            shutil.copymode(Path(partial) / "config.json", path)
        stale = {
            *directory.glob("model-*-of-*.safetensors"),
            directory / WEIGHTS,
            directory / INDEX,
        }
        written = {path.replace(directory / path.name) for path in sorted(Path(partial).iterdir())}
    for path in stale - written:
        path.unlink(missing_ok=True)


def _check(table: list[Entry], stored: dict[str, Any], family: Family, config: Any) -> None:
    """Reads back the config that we are about to write, and compares the model it describes."""

    def shapes(table: list[Entry]) -> set[tuple[str, tuple[int, ...]]]:
        return {(entry.leaf.path, entry.leaf.shape) for entry in table}

    names = {entry.tensor.name.removeprefix(family.prefix) for entry in table}
    read = family.read_config(json.loads(json.dumps(stored)), names)
    if different := shapes(table) ^ shapes(entries(skeleton(family, read), family)):
        raise UsageError(
            f"{min(different)[0]} does not fit a {stored['model_type']} checkpoint with this "
            "model's config. Either transformers has no such combination of options, or a layer "
            "was replaced: build the model from a config that describes it."
        )


def _tensors(table: list[Entry]) -> Iterator[tuple[str, np.ndarray]]:
    fused: dict[str, np.ndarray] = {}
    for entry in table:
        whole = to_host(entry.leaf.value)
        for at, name in entry.pieces():
            # Copied into place: safetensors would silently scramble a transposed view.
            tensor = fused.setdefault(name, np.empty(entry.stored_shape, whole.dtype))
            index = entry.stored_index(tuple(slice(0, size) for size in entry.shape))
            tensor[index] = entry.as_stored(whole[at][: entry.shape[0]])
            if entry.tensor.part[0] == entry.tensor.part[1] - 1:
                yield name, fused.pop(name)
            if name.endswith(".running_mean"):  # PyTorch expects this counter beside it
                yield name.replace("running_mean", "num_batches_tracked"), np.zeros((), np.int64)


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
