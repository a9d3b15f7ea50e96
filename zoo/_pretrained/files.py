"""Finding and reading the files of a checkpoint."""

import collections
import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from zoo._base import INDEX, WEIGHTS, Repository, UsageError
from zoo.models import Family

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
# Of tokenizers, which only other libraries read.
OTHER_INPUT = (
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_CHUNK = 2**20  # elements read at a time; the pages of an open file count as our memory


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


class Tensors:
    """The tensors of a checkpoint, by their names without the family's prefix."""

    def __init__(self, files: list[Path], family: Family):
        self.where: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._family = family
        for path in files:
            names = list(shapes_in(path))
            for stored in names:
                if (name := self.short(stored)) in self.where:
                    raise UsageError(f"{stored} is in both {self.where[name][0]} and {path}.")
                self.where[name] = (path, stored)
            self.add(path, {stored: stored for stored in names})

    def short(self, name: str) -> str:
        name = name.removeprefix(self._family.prefix)
        for old, new in self._family.renamed.items():
            name = name.removesuffix(old) + new if name.endswith(old) else name
        return name

    def add(self, path: Path, names: Mapping[str, str]) -> None:
        """From names in the file to names in a checkpoint. They replace any of the same name."""
        with _opened(path) as file:
            for stored, full in names.items():
                name, tensor = self.short(full), file.get_slice(stored)
                self.where[name], self.shapes[name] = (path, stored), tuple(tensor.get_shape())
                self.dtypes[name] = tensor.get_dtype()

    def precision(self) -> str:
        """The dtype of most of the numbers."""
        sizes: collections.Counter[str] = collections.Counter()
        for name, shape in self.shapes.items():
            sizes[self.dtypes[name]] += math.prod(shape)
        return {"BF16": "bfloat16", "F16": "float16"}.get(sizes.most_common(1)[0][0], "float32")

    def rename(self, old: str, new: str) -> None:
        self.where[new], self.shapes[new] = self.where.pop(old), self.shapes.pop(old)
        self.dtypes[new] = self.dtypes.pop(old)

    def remove(self, name: str) -> None:
        del self.where[name], self.shapes[name], self.dtypes[name]

    def read(self, name: str, index: tuple[slice, ...], into: np.ndarray) -> None:
        """Copies a slice of a tensor, a few rows at a time."""
        path, stored = self.where[name]
        rows = max(_CHUNK * self.shapes[name][0] // int(np.prod(self.shapes[name])), 1)
        for at in range(0, len(into), rows):
            start = index[0].start + at
            with _opened(path) as file:
                part = (slice(start, min(start + rows, index[0].stop)), *index[1:])
                into[at : at + rows] = file.get_slice(stored)[part]

    def whole(self, name: str) -> np.ndarray:
        return read_tensor(*self.where[name])

    def equal(self, first: str, second: str) -> bool:
        if (shape := self.shapes[first]) != self.shapes[second]:
            return False
        rows = max(_CHUNK // shape[1], 1)
        for start in range(0, shape[0], rows):
            stop = min(start + rows, shape[0])
            both = np.empty((2, stop - start, shape[1]), np.float32)
            for name, into in zip((first, second), both, strict=True):
                self.read(name, (slice(start, stop), slice(0, shape[1])), into)
            if not np.array_equal(*both):
                return False
        return True
