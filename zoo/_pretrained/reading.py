"""Filling one weight from a checkpoint's tensors, a few rows at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array

from zoo._kernels import rounded
from zoo._pretrained.table import Entry
from zoo._pretrained.tensors import CHUNK, Tensors
from zoo._sharding import Split


def _aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A CPU device takes over memory that is aligned to 64 bytes, instead of copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _parts(
    entry: Entry, tensors: Tensors, prefix: str, spans: Sequence[range]
) -> Iterator[tuple[tuple[Any, ...], np.ndarray]]:
    """Of a block of the weight, each with its place there. Padding and absent tensors have none."""
    leading, (rows, *rest) = spans[: entry.stacked], spans[entry.stacked :]
    others = tuple(slice(span.start, span.stop) for span in rest)
    step = len(rows) if entry.stored.transposed else max(CHUNK // math.prod(entry.shape[1:]), 1)
    for at in np.ndindex(tuple(map(len, leading))):
        position = tuple(span[i] for span, i in zip(leading, at, strict=True))
        if (tensor := tensors.found.get(entry.name(position).removeprefix(prefix))) is None:
            continue
        for start in range(rows.start, min(rows.stop, entry.shape[0]), step):
            some = slice(start, min(start + step, rows.stop))
            part = entry.read(tensor.read, position, (some, *others))
            yield (*at, slice(start - rows.start, start - rows.start + len(part))), part


def read_weight(entry: Entry, tensors: Tensors, prefix: str, sharding: Sharding | None) -> Array:
    """Each device reads only its own slices."""
    shape, dtype = entry.leaf.shape, entry.leaf.value.dtype

    def read(index: Any) -> np.ndarray:
        if not shape:
            return tensors.found[entry.name(()).removeprefix(prefix)].read().astype(dtype)
        spans = [range(size)[part] for size, part in zip(shape, index, strict=True)]
        shard = _aligned_zeros(tuple(map(len, spans)), dtype)
        for place, part in _parts(entry, tensors, prefix, spans):
            shard[place] = part
        return shard

    if sharding is None:
        return jax.device_put(read((slice(None),) * len(shape))).block_until_ready()
    return jax.make_array_from_callback(shape, sharding, read).block_until_ready()


def read_quantized(
    entry: Entry, tensors: Tensors, prefix: str, split: Split, bits: Any
) -> list[np.ndarray]:
    """The arrays that `zoo.quantize` would make of the weight, on the host."""
    weight = entry.leaf.value
    shapes = jax.tree.leaves(jax.eval_shape(lambda x: rounded(x, split, bits), weight))
    arrays = [_aligned_zeros(x.shape, x.dtype) for x in shapes]
    for place, part in _parts(entry, tensors, prefix, list(map(range, weight.shape))):
        found = jax.tree.leaves(rounded(part.astype(weight.dtype), split, bits))
        for array, rows in zip(arrays, found, strict=True):
            array[place] = rows
    return arrays
