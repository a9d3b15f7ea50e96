"""Exporting checkpoints."""

import collections
import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo import lora
from zoo._base import INDEX, WEIGHTS, UsageError, path_of, warn, with_fields
from zoo._kernels import is_half
from zoo._pretrained.faithful import check_faithful
from zoo._pretrained.load import always_wide, check_dtype
from zoo._pretrained.peft_format import ADAPTER_WEIGHTS
from zoo._pretrained.replace import replace_checkpoint
from zoo._pretrained.rounding import cost_of_rounding
from zoo._pretrained.settings import CONFIG, settings_files
from zoo._pretrained.table import Entry, entries, names_in, stored_tensors
from zoo._pretrained.tensors import Tensors
from zoo._pretrained.wrapping import wrapped
from zoo._pretrained.write_adapter import adapter_files, base_of
from zoo._sharding import (
    on_first_host,
)
from zoo.models import Extras, Family, Layout, family_of
from zoo.nn import dequantize


def save_pretrained(
    model: Any,
    directory: str | os.PathLike[str],
    *,
    max_file_bytes: int = 5 * 10**9,
    dtype: Any = None,
    adapter: bool = False,
    base: str | os.PathLike[str] | None = None,
    text_only: bool = False,
) -> None:
    """Writes `config.json` and safetensors files that transformers loads. Adapters are merged.

    A checkpoint already there is replaced once the new one is complete, so that the folder always
    loads as one or the other. Its weights in other formats, and a tokenizer that does not fit the
    new model, are moved into a folder `former-N`. With several hosts, each makes the call and the
    first one writes.

    Args:
        model: of a registered family, on any mesh. Quantised weights are written as floats.
        directory: the folder to write into, or a gs:// URL.
        max_file_bytes: larger checkpoints are cut into several files.
        dtype: of the stored weights; by default each one's own, and float32 where an adapter is
            merged. If half precision rounds a merged adapter, a warning says what that costs.
        adapter: writes only the LoRA adapters and any new head, in peft's format.
        base: the checkpoint that those belong to, or that has the model's towers for images and
            sound; by default the one that it was read from. One with other weights is refused.
        text_only: writes a text model without its towers.
    """
    family = family_of(model)
    if family is None:
        raise UsageError(
            f"{type(model).__name__} has no Hugging Face form. Use zoo.save_checkpoint, which "
            "takes any model, or give it one with zoo.models.register_family."
        )
    check_dtype(dtype)
    folder = path_of(directory)
    if text_only:
        model = _without_towers(model)
    if adapter:
        _save_adapter(model, family, folder, dtype, base)
    elif base is not None and Extras.of(model.config).layout.carried is None:
        raise UsageError("base is for an adapter. Pass adapter=True too, or leave it out.")
    else:
        model = dequantize(model)
        merged = lora.merge(model)
        if is_half(dtype) and (cost := cost_of_rounding(merged, lora.without(model), dtype)):
            warn(cost, stacklevel=2)
        _save_whole(merged, family, folder, dtype, max_file_bytes, base)


def _without_towers(model: Any) -> Any:
    if "extras" not in vars(model.config):
        return model
    extras = Extras.of(model.config)
    extras = extras._replace(layout=Layout(fused_experts=extras.layout.fused_experts))
    return with_fields(model, config=dataclasses.replace(model.config, extras=extras.as_field()))


def _carried(
    model: Any, table: list[Entry], family: Family, base: Any
) -> Iterable[tuple[str, np.ndarray]]:
    """The tensors that came with the model, and that it does not use."""
    if (checksum := Extras.of(model.config).layout.carried) is None:
        return ()
    remedy = (
        "Name the checkpoint that it was read from as base=, or write the text model alone, with "
        "text_only=True or --text-only."
    )
    try:
        source = base_of(model, base)
        tensors = Tensors(source)
    except UsageError as error:
        raise UsageError(f"The towers of this model cannot be read: {error}\n{remedy}") from error
    tensors.carry_unused(names_in(table, family))
    if tensors.checksum_of_carried() != checksum:
        raise UsageError(f"{source.name} has other towers than this model came with. {remedy}")
    return tensors.carried_tensors()


def _save_adapter(model: Any, family: Family, folder: Path, dtype: Any, base: Any) -> None:
    tensors, files = adapter_files(model, family, base)
    tensors = {name: _cast(tensor, dtype, name) for name, tensor in tensors.items()}

    def write(partial: Path) -> None:
        _write_file(tensors, partial / ADAPTER_WEIGHTS)

    on_first_host(lambda: replace_checkpoint(folder, write, files))


def _save_whole(
    model: Any, family: Family, folder: Path, dtype: Any, most_bytes: int, base: Any
) -> None:
    table = entries(model, family)
    files = settings_files(family, model.config)
    files[CONFIG]["torch_dtype"] = jnp.dtype(dtype or _type_to_load_in(model, table, family)).name
    check_faithful(model, table, files[CONFIG], family)
    layout = Extras.of(model.config).layout
    if layout.wrapper is not None:
        files[CONFIG] = wrapped(files[CONFIG], layout.wrapper)
    own = _tensors(table, family, dtype, always_wide(model, family, dtype))
    renamed = ((layout.stored_name(name), tensor) for name, tensor in own)
    groups = _groups(itertools.chain(renamed, _carried(model, table, family, base)), most_bytes)
    origin, _ = vars(model.config).get("origin") or (None, None)

    def write() -> None:
        try:
            replace_checkpoint(folder, functools.partial(_write, groups), files, origin)
        finally:
            if jax.process_count() > 1:  # the others go on gathering, even after a failure here
                collections.deque(groups, 0)

    if jax.process_index() != 0:
        collections.deque(groups, 0)  # the first host needs the others' shards
    on_first_host(write)


def _type_to_load_in(model: Any, table: list[Entry], family: Family) -> Any:
    """The narrowest that rounds nothing: transformers reads every weight in the type named."""
    types = {entry.leaf.path: entry.leaf.value.dtype for entry in table if not entry.leaf.is_state}
    narrowest = min(types.values(), key=lambda dtype: dtype.itemsize)
    wide = always_wide(model, family, narrowest)
    return jnp.result_type(*(dtype for path, dtype in types.items() if path not in wide))


def _tensors(
    table: list[Entry], family: Family, dtype: Any, wide: set[str]
) -> Iterator[tuple[str, np.ndarray]]:
    cast = [entry for entry in table if not entry.leaf.is_state and entry.leaf.path not in wide]
    weights = {name for entry in cast for _, name in entry.pieces()}
    for name, tensor in stored_tensors(table):
        yield name, _cast(tensor, dtype, name) if name in weights else tensor
    yield from family.constants([name for entry in table for _, name in entry.pieces()]).items()


def _cast(tensor: np.ndarray, dtype: Any, name: str) -> np.ndarray:
    if dtype is None or not jnp.issubdtype(tensor.dtype, jnp.floating):
        return tensor
    if (largest := float(np.abs(tensor).max(initial=0))) > float(jnp.finfo(dtype).max):
        raise UsageError(
            f"{name} holds {largest:.3g}, which {jnp.dtype(dtype)} cannot. Export in float32."
        )
    return tensor.astype(jnp.dtype(dtype))


def _groups(tensors: Iterator[tuple[str, np.ndarray]], limit: float) -> Iterator[dict[str, Any]]:
    group: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        if group and size + tensor.nbytes > limit:
            yield group
            group, size = {}, 0
        group[name], size = tensor, size + tensor.nbytes
    yield group


def _write_file(tensors: dict[str, np.ndarray], path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(
            f"Could not write the weights: {error}\nWhat the folder held is intact. Make room on "
            "the disk, or choose another folder."
        ) from error


def _write(groups: Iterator[dict[str, np.ndarray]], folder: Path) -> None:
    contents, total = [], 0
    for i, group in enumerate(groups):
        _write_file(group, folder / str(i))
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
