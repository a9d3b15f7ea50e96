"""Tensors that a checkpoint stores quantised, read as the numbers that they stand for."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zoo._base import UsageError
from zoo._pretrained.files import StoredTensor

Index = tuple[slice, ...]
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4 = np.concatenate([_FP4, -_FP4])


def check_scheme(settings: Any) -> None:
    """`settings` is the quantization_config of a config.json."""
    if settings is None:
        return
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if isinstance(settings, dict) and settings.keys() & {"load_in_4bit", "load_in_8bit"}:
        method = method or "bitsandbytes"
    if method == "fp8" and settings.get("expert_dtype", "fp8") != "fp8":
        method = f"fp8 with expert_dtype={settings['expert_dtype']}"
    if method not in ("fp8", "mxfp4"):
        raise UsageError(
            f"Its quantization_config names the scheme {method!r}, and zoo reads only 'fp8' and "
            "'mxfp4'. Load the checkpoint that it was made from, with bits=8 or bits=4."
        )


class BlockFP8(NamedTuple):
    """8-bit floats, with a scale for each block of a matrix, or one for all of it."""

    values: StoredTensor
    scales: StoredTensor
    block: tuple[int, ...]
    dtype: str = "F32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self, index: Index = ()) -> np.ndarray:
        index = index or (slice(None),) * len(self.shape)
        scales = self.scales.read()
        scales = 2.0 ** (scales - 127.0) if scales.dtype == np.uint8 else scales
        counts = [-(-size // each) for size, each in zip(self.shape, self.block, strict=True)]
        spans = zip(self.shape, index, self.block, strict=True)
        blocks = np.ix_(*(np.arange(size)[span] // each for size, span, each in spans))
        return self.values.read(index).astype("f4") * scales.astype("f4").reshape(counts)[blocks]


class MXFP4(NamedTuple):
    """Experts' matrices, transposed: blocks of 32 four-bit floats, each with a power of two."""

    values: StoredTensor
    scales: StoredTensor
    dtype: str = "BF16"  # which holds them exactly

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, blocks, pairs = self.values.shape
        return experts, 2 * blocks * pairs, outputs

    def read(self, index: Index = ()) -> np.ndarray:
        experts, inputs, outputs = index or (slice(None),) * 3
        pairs = self.values.read((experts, outputs))
        numbers = _FP4[np.stack([pairs & 15, pairs >> 4], -1)].reshape(*pairs.shape[:3], -1)
        powers = self.scales.read((experts, outputs)).astype(np.int32) - 127
        return np.ldexp(numbers, powers[..., None]).reshape(*pairs.shape[:2], -1).mT[:, inputs]


Tensor = StoredTensor | BlockFP8 | MXFP4


def file_of(tensor: Tensor) -> Path:
    return tensor.path if isinstance(tensor, StoredTensor) else tensor.values.path


def dequantised(
    stored: Mapping[str, StoredTensor], settings: Mapping[str, Any] | None
) -> dict[str, Tensor]:
    """With each quantised tensor and its scales as one."""
    found: dict[str, Tensor] = dict(stored)
    method = settings and settings["quant_method"]
    for name, values in stored.items():
        packed = name.removesuffix("_blocks")
        if method == "fp8" and name.endswith("activation_scale"):  # only weights are quantised here
            del found[name]
        elif method == "fp8" and values.dtype.startswith("F8") and f"{name}_scale_inv" in stored:
            found[name] = _block_fp8(values, stored[f"{name}_scale_inv"], settings or {})
            del found[f"{name}_scale_inv"]
        elif method == "mxfp4" and packed != name and f"{packed}_scales" in stored:
            found[packed] = _mxfp4(values, stored[f"{packed}_scales"])
            del found[name], found[f"{packed}_scales"]
    return found


def _block_fp8(values: StoredTensor, scales: StoredTensor, settings: Mapping[str, Any]) -> BlockFP8:
    matrix = settings.get("weight_block_size", (128, 128))
    if matrix is None or math.prod(scales.shape) == math.prod(values.shape[:-2]):
        matrix = values.shape[-2:]
    block = (*[1] * (len(values.shape) - 2), *matrix)
    if len(block) != len(values.shape) or not all(type(x) is int and x > 0 for x in block):
        raise UsageError(f"weight_block_size={matrix} does not describe blocks of {values.name}.")
    counts = [-(-size // each) for size, each in zip(values.shape, block, strict=True)]
    if [x for x in counts if x > 1] != [x for x in scales.shape if x > 1]:
        raise UsageError(
            f"{scales.name} has shape {scales.shape}, but weight_block_size={list(matrix)} implies "
            f"{tuple(counts)}. Is its config.json the right one?"
        )
    return BlockFP8(values, scales, block)


def _mxfp4(values: StoredTensor, scales: StoredTensor) -> MXFP4:
    if (values.dtype, scales.dtype, len(values.shape), values.shape[:3]) != (
        "U8",
        "U8",
        4,
        scales.shape,
    ):
        raise UsageError(f"{values.name} and {scales.name} are not experts in MXFP4.")
    return MXFP4(values, scales)
