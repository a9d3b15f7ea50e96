"""Finding and reading the files of a checkpoint."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zoo._base import INDEX, WEIGHTS, Repository, UsageError

PREPARING_INPUT = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
)
# What the towers around a text model need.
OF_TOWERS = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
# Of tokenizers, which only other libraries read.
OTHER_INPUT = (
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_DTYPES = {
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}


def weight_files(repository: Repository) -> list[Path]:
    if single := repository.find(WEIGHTS):
        return [single]
    if not repository.find(INDEX):
        raise UsageError(
            f"{repository.name} has no {WEIGHTS}. zoo never opens a pickle such as "
            "pytorch_model.bin: load that in transformers and call save_pretrained."
        )
    weight_map = repository.json(INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UsageError(
            f"{INDEX} in {repository.name} must have a weight_map from each tensor to its file. "
            "Fetch it again."
        )
    names = sorted(set(map(str, weight_map.values())))
    if outside := [name for name in names if Path(name).name != name]:
        raise UsageError(
            f"{INDEX} in {repository.name} points outside its folder, to {outside[0]}."
        )
    return repository.need_all(names)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise UsageError(f"{path} is truncated or corrupt ({error}). Fetch it again.") from error


def shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    with _opened(path) as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def read_tensor(path: Path, name: str) -> np.ndarray:
    with _opened(path) as file:
        return file.get_tensor(name)


class StoredTensor(NamedTuple):
    """A tensor as it lies in its file."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # by safetensors' name
    offset: int

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        """safetensors gives NumPy no 8-bit floats, so this maps the file."""
        if self.dtype not in _DTYPES:
            raise UsageError(
                f"In {self.path}, {self.name} has the type {self.dtype}, which zoo lacks."
            )
        if not math.prod(self.shape):
            return np.zeros(self.shape, _DTYPES[self.dtype])[index]
        mapped = np.memmap(
            self.path, _DTYPES[self.dtype], "r", self.offset, (math.prod(self.shape),)
        )
        return np.array(mapped.reshape(self.shape)[index], order="C")


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    with _opened(path), path.open("rb") as file:  # the first has checked the header
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    return {
        name: StoredTensor(
            path, name, tuple(x["shape"]), x["dtype"], 8 + length + x["data_offsets"][0]
        )
        for name, x in header.items()
        if name != "__metadata__"
    }
