"""Importing checkpoints."""

import contextlib
import os
import re
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from zoo._base import (
    ADAPTER_CONFIG,
    Repository,
    UsageError,
    first_few,
    interpreting,
    warn,
    with_fields,
)
from zoo._kernels import is_half, kept_wide
from zoo._pretrained.counts import check_depth, check_pieces
from zoo._pretrained.read_adapter import Adapter
from zoo._pretrained.reading import read_quantized, read_weight
from zoo._pretrained.settings import Settings
from zoo._pretrained.table import Entry, entries, names_in
from zoo._pretrained.tensors import Tensors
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
from zoo.nn import check_bits, quantizable, quantize, store_statistics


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


def check_dtype(dtype: Any) -> None:
    if dtype is not None and not (
        jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize > 1
    ):
        raise UsageError(
            f"dtype is {dtype}; use float32, bfloat16 or float16. For smaller weights, "
            "zoo.from_pretrained takes bits=8 or bits=4."
        )


def from_pretrained(
    name_or_dir: str | os.PathLike[str],
    mesh: Mesh | None = None,
    dtype: Any = None,
    revision: str | None = None,
    bits: int | None = None,
    **options: Any,
) -> Any:
    """`zoo.from_pretrained`, for all but runs."""
    check_dtype(dtype)
    if bits is not None:
        check_bits(bits)
    repository = Repository(name_or_dir, revision)
    with repository.unchanging():
        if not repository.is_adapter:
            return _read(repository, Settings(repository, options), mesh, dtype, bits, None)
        with interpreting(f"The {ADAPTER_CONFIG} of {repository.name}"):
            adapter = Adapter(repository)
        base = repository.base()
        with base.unchanging():
            settings = Settings(base, options)
            adapter.describe_head(settings)
            model = adapter.attach(
                _read(base, settings, mesh, dtype, bits or adapter.bits, adapter), settings.family
            )
    if mesh is None or is_tracing(None):
        return with_arrays(model, [jnp.asarray(x) for x in arrays_in(model)])
    return with_arrays(model, list(map(put, arrays_in(model), array_shardings(model, mesh))))


def _read(
    repository: Repository,
    settings: Settings,
    mesh: Mesh | None,
    dtype: Any,
    bits: int | None,
    adapter: Adapter | None,
) -> Any:
    family = settings.family
    config = settings.config(None)  # what it refuses is refused before any weights download
    if is_tracing(None):
        model = _described(settings, config, dtype)
        model = quantize(model, bits) if bits else model
        return with_arrays(model, [_unread(leaf.value) for leaf in weights_in(model)])
    tensors = Tensors(repository)
    if adapter is not None:
        adapter.overlay(tensors, settings)
    settings.layout = tensors.layout
    config = settings.config(set(tensors.found))
    if is_ours(family):
        check_depth(config, len(tensors.found), repository.name)
    model = _described(settings, config, dtype)
    table = {entry.leaf.path: entry for entry in entries(model, family)}
    check_pieces(list(table.values()), family, len(tensors.found), repository.name)
    tensors.carry_unused(names_in(table.values(), family))
    if tensors.carried:
        settings.layout = tensors.layout._replace(carried=tensors.checksum_of_carried())
        model = with_fields(model, config=settings.config(set(tensors.found)))
    if (wrapper := settings.layout.wrapper) is not None:
        warn(
            f"{repository.name} is a {wrapper['model_type']} checkpoint, and zoo runs only its "
            "text model. An export carries its towers over unchanged.",
            stacklevel=4,
        )
    try:
        _check(list(table.values()), tensors, family, repository.name)
    except UsageError as error:
        if adapter is None or not adapter.replacements:
            raise
        raise UsageError(
            f"{adapter.name} replaces {first_few(adapter.replacements.values())}, and then its "
            f"base does not load. Merge it with peft, and save the result. The fault: {error}"
        ) from error
    splits = quantizable(model) if bits else {}
    model = quantize(model, bits) if bits else model
    leaves = weights_in(model)
    shardings: list[Any] = [None] * len(leaves)
    if mesh is not None:
        shardings = array_shardings(model, mesh, warn=True)
    arrays, waiting = [], list[np.ndarray]()
    for leaf, sharding in zip(leaves, shardings, strict=True):
        if (owner := leaf.path.rpartition(".")[0]) in splits:  # whose arrays come in a row
            waiting = waiting or read_quantized(
                table[owner], tensors, family.prefix, splits[owner], bits
            )
            arrays.append(
                jax.device_put(waiting.pop(0))
                if sharding is None
                else put(waiting.pop(0), sharding)
            )
        elif leaf.path in table:
            arrays.append(read_weight(table[leaf.path], tensors, family.prefix, sharding))
        else:
            arrays.append(leaf.value)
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
        if copy in tensors.found and original not in tensors.found:
            tensors.found[original] = tensors.found.pop(copy)
    extra = [n for n in tensors.found if n not in short and not re.fullmatch(family.ignored, n)]
    dropped = [name for name in extra if re.fullmatch(family.dropped, name)]
    extra = [tensors.stored_names[n] for n in extra if n not in dropped and n not in tied]
    short = {
        key: name
        for key, name in short.items()
        if key in tensors.found or not re.fullmatch(family.optional, key)
    }
    faults = []
    if missing := [name for key, name in short.items() if key not in tensors.found]:
        faults.append(f"lacks {first_few(missing)}")
    if extra:
        faults.append(f"has extra tensors, {first_few(extra)}")
    if faults:
        raise UsageError(f"{source} {' and '.join(faults)}. Is its config.json the right one?")
    for key, name in short.items():
        tensor = tensors.found[key]
        if tensor.dtype not in ("F64", "F32", "F16", "BF16"):
            raise UsageError(
                f"In {source}, {name} is quantised to {tensor.dtype}, by no scheme that its "
                "config.json names and zoo reads."
            )
        if tensor.shape != wanted[name].stored_shape:
            raise UsageError(
                f"In {source}, {name} has shape {tensor.shape}, but config.json implies "
                f"{wanted[name].stored_shape}."
            )
    for copy, original in tied.items():
        if copy in tensors.found and not tensors.equal(copy, original):
            raise UsageError(
                f"In {source}, {copy} differs from {original}, but config.json ties them. "
                "Set tie_word_embeddings to false to keep both."
            )
    if dropped:
        warn(f"Left out a head that zoo lacks: {first_few(dropped)}.", stacklevel=4)
