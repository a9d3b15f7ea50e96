"""Importing checkpoints."""

import contextlib
import math
import os
import re
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding
from jaxtyping import Array

from zoo._base import ADAPTER_CONFIG, Repository, UsageError, first_few, interpreting, warn
from zoo._kernels import is_half, kept_wide
from zoo._pretrained.counts import check_depth, check_pieces
from zoo._pretrained.files import Tensors, weight_files
from zoo._pretrained.read_adapter import Adapter
from zoo._pretrained.settings import Settings
from zoo._pretrained.table import Entry, entries
from zoo._sharding import (
    Leaf,
    array_shardings,
    arrays_in,
    is_tracing,
    matching,
    put,
    weights_in,
    with_arrays,
)
from zoo.models import Family, is_ours
from zoo.nn import store_statistics


def always_wide(model: Any, family: Family, dtype: Any) -> set[str]:
    """The paths of the weights that stay in float32 when the others are in `dtype`."""
    if not is_half(dtype):
        return set()
    paths = [leaf.path for leaf in weights_in(model)]
    listed = (matching(pattern, paths, needed=False) for pattern in family.in_float32)
    return kept_wide(model, dtype).union(*listed)


def skeleton(family: Family, config: Any, dtype: Any = None) -> Any:
    """The model as shapes, in inference mode. Statistics, and what needs it, stay in float32."""
    dtype = dtype or jnp.float32
    model = eqx.filter_eval_shape(lambda: family.model(config, key=jax.random.key(0)))
    wide = always_wide(model, family, dtype)

    def type_of(leaf: Leaf) -> Any:
        return leaf.value.dtype if leaf.is_state else jnp.float32 if leaf.path in wide else dtype

    shapes = [jax.ShapeDtypeStruct(leaf.shape, type_of(leaf)) for leaf in weights_in(model)]
    return eqx.nn.inference_mode(with_arrays(model, shapes))


def from_pretrained(
    name_or_dir: str | os.PathLike[str],
    mesh: Mesh | None = None,
    dtype: Any = None,
    revision: str | None = None,
    **options: Any,
) -> Any:
    """`zoo.from_pretrained`, for all but runs."""
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise UsageError(f"dtype is {dtype}; use a float such as jnp.bfloat16.")
    repository = Repository(name_or_dir, revision)
    with repository.unchanging():
        if not repository.is_adapter:
            return _read(repository, Settings(repository, options), mesh, dtype, None)
        with interpreting(f"The {ADAPTER_CONFIG} of {repository.name}"):
            adapter = Adapter(repository)
        base = repository.base()
        with base.unchanging():
            settings = Settings(base, options)
            adapter.describe_head(settings)
            model = adapter.attach(_read(base, settings, mesh, dtype, adapter), settings.family)
    if mesh is None or is_tracing(None):
        return with_arrays(model, [jnp.asarray(x) for x in arrays_in(model)])
    return with_arrays(model, list(map(put, arrays_in(model), array_shardings(model, mesh))))


def _read(
    repository: Repository,
    settings: Settings,
    mesh: Mesh | None,
    dtype: Any,
    adapter: Adapter | None,
) -> Any:
    family = settings.family
    config = settings.config(None)  # what it refuses is refused before any weights download
    if is_tracing(None):
        model = _described(settings, config, dtype)
        return with_arrays(model, [_unread(leaf.value) for leaf in weights_in(model)])
    tensors = Tensors(weight_files(repository), family)
    if adapter is not None:
        adapter.overlay(tensors, settings)
    config = settings.config(set(tensors.shapes))
    if is_ours(family):
        check_depth(config, len(tensors.shapes), repository.name)
    model = _described(settings, config, dtype)
    table = {entry.leaf.path: entry for entry in entries(model, family)}
    check_pieces(list(table.values()), family, len(tensors.shapes), repository.name)
    try:
        _check(list(table.values()), tensors, family, repository.name)
    except UsageError as error:
        if adapter is None or not adapter.replacements:
            raise
        raise UsageError(
            f"{adapter.name} replaces {first_few(adapter.replacements.values())}, and then its "
            f"base does not load. Merge it with peft, and save the result. The fault: {error}"
        ) from error
    leaves = weights_in(model)
    shardings: list[Any] = [None] * len(leaves)
    if mesh is not None:
        shardings = array_shardings(model, mesh, warn=True)
    arrays = [
        _load(table[leaf.path], tensors, family.prefix, sharding)
        if leaf.path in table
        else leaf.value
        for leaf, sharding in zip(leaves, shardings, strict=True)
    ]
    return store_statistics(with_arrays(model, arrays))


def _described(settings: Settings, config: Any, dtype: Any) -> Any:
    """A fault in building a family of the user's own may be theirs, and keeps its traceback."""
    with interpreting(settings.file) if is_ours(settings.family) else contextlib.nullcontext():
        return skeleton(settings.family, config, dtype)


def _unread(shape: jax.ShapeDtypeStruct) -> Array:
    """Has a shape, but cannot be computed: weights must not become a program's constants."""

    def refuse() -> None:
        raise UsageError("Call zoo.from_pretrained outside jit; it takes the mesh itself.")

    return jax.pure_callback(refuse, shape)


def _check(table: list[Entry], tensors: Tensors, family: Family, source: str) -> None:
    wanted = {name: entry for entry in table for _, name in entry.pieces()}
    short = {name.removeprefix(family.prefix): name for name in wanted}
    tied = {
        copy.removeprefix(family.prefix): original.removeprefix(family.prefix)
        for copy, original in family.tied.items()
        if copy not in wanted
    }
    for copy, original in tied.items():
        if copy in tensors.shapes and original not in tensors.shapes:
            tensors.rename(copy, original)
    extra = [n for n in tensors.shapes if n not in short and not re.fullmatch(family.ignored, n)]
    dropped = [name for name in extra if re.fullmatch(family.dropped, name)]
    extra = [tensors.where[n][1] for n in extra if n not in dropped and n not in tied]
    short = {
        key: name
        for key, name in short.items()
        if key in tensors.shapes or not re.fullmatch(family.optional, key)
    }
    faults = []
    if missing := [name for key, name in short.items() if key not in tensors.shapes]:
        faults.append(f"lacks {first_few(missing)}")
    if extra:
        faults.append(f"has extra tensors, {first_few(extra)}")
    if faults:
        raise UsageError(f"{source} {' and '.join(faults)}. Is its config.json the right one?")
    for key, name in short.items():
        if tensors.shapes[key] != wanted[name].stored_shape:
            raise UsageError(
                f"In {source}, {name} has shape {tensors.shapes[key]}, but config.json implies "
                f"{wanted[name].stored_shape}."
            )
        if tensors.dtypes[key] not in ("F64", "F32", "F16", "BF16"):
            raise UsageError(f"In {source}, {name} is quantised to {tensors.dtypes[key]}.")
    for copy, original in tied.items():
        if copy in tensors.shapes and not tensors.equal(copy, original):
            raise UsageError(
                f"In {source}, {copy} differs from {original}, but config.json ties them. "
                "Set tie_word_embeddings to false to keep both."
            )
    if dropped:
        warn(f"Left out a head that zoo lacks: {first_few(dropped)}.", stacklevel=4)


def _aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A CPU device takes over memory that is aligned to 64 bytes, instead of copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _load(entry: Entry, tensors: Tensors, prefix: str, sharding: Sharding | None) -> Array:
    shape, stacked = entry.leaf.shape, entry.stacked

    def read(index: Any) -> np.ndarray:
        spans = [range(size)[part] for size, part in zip(shape, index, strict=True)]
        shard = _aligned_zeros(tuple(map(len, spans)), entry.leaf.value.dtype)
        if not shape:
            return tensors.whole(entry.name(()).removeprefix(prefix)).astype(shard.dtype)
        inner = tuple(
            slice(span.start, min(span.stop, size))
            for span, size in zip(spans[stacked:], entry.shape, strict=True)
        )
        for at in np.ndindex(shard.shape[:stacked]):
            name = entry.name(tuple(span[i] for span, i in zip(spans, at, strict=False)))
            if name.removeprefix(prefix) in tensors.shapes:  # an optional one stays zeros
                for where, into in entry.locate(inner, shard[at]):
                    tensors.read(name.removeprefix(prefix), where, into)
        return shard

    if sharding is None:
        return jax.device_put(read((slice(None),) * len(shape))).block_until_ready()
    return jax.make_array_from_callback(shape, sharding, read).block_until_ready()
