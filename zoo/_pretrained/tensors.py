"""The tensors of a checkpoint, by the names that its family knows."""

import collections
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from zoo._base import Repository, UsageError
from zoo._pretrained.files import tensors_in, weight_files
from zoo._pretrained.schemes import Tensor, dequantised, file_of
from zoo._pretrained.wrapping import Stored, in_text_model, text_prefixes
from zoo.models import Layout

CHUNK = 2**20  # elements read at a time; the pages of an open file count as our memory


class Tensors:
    """`found` has them by their names without the family's prefix; `carried`, the model's lack."""

    def __init__(self, repository: Repository):
        stored = Stored.of(repository)
        self._family, self._wrapper = stored.family, stored.wrapper
        in_files: dict[str, Any] = {}
        for path in weight_files(repository):
            for name, tensor in tensors_in(path).items():
                if in_files.setdefault(name, tensor) is not tensor:
                    raise UsageError(f"{name} is in both {in_files[name].path} and {path}.")
        self._prefixes = text_prefixes(in_files) if self._family.wrapped_in else {}
        self.found: dict[str, Tensor] = {}
        self.carried: dict[str, Tensor] = {}
        self.stored_names: dict[str, str] = {}
        for name, each in dequantised(in_files, stored.quantization).items():
            if self._wrapper is not None and not in_text_model(name):
                self.carried[name] = each
            elif (short := self.short(name)) in self.found:
                raise UsageError(
                    f"{name} is in both {file_of(self.found[short])} and {file_of(each)}."
                )
            else:
                self.found[short], self.stored_names[short] = each, name

    def short(self, name: str) -> str:
        if self._family.wrapped_in:
            name = in_text_model(name) or name
        name = name.removeprefix(self._family.prefix)
        for old, new in self._family.renamed.items():
            name = name.removesuffix(old) + new if name.endswith(old) else name
        return name

    def add(self, path: Path, names: Mapping[str, str]) -> None:
        """From names in the file to names in a checkpoint. They replace any of the same name."""
        in_file = tensors_in(path)
        for stored, full in names.items():
            name = self.short(full)
            self.found[name], self.stored_names[name] = in_file[stored], stored

    def carry_unused(self, used: set[str]) -> None:
        for name in [
            x for x in self.found if x not in used and re.fullmatch(self._family.carried, x)
        ]:
            self.carried[self.stored_names[name]] = self.found.pop(name)

    @property
    def layout(self) -> Layout:
        """Without the checksum of what is carried."""
        is_fused = any(name.endswith("mlp.experts.down_proj") for name in self.found)
        return Layout(self._wrapper, self._prefixes or None, is_fused)

    def carried_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        return (
            (name, np.ascontiguousarray(x.read()).reshape(x.shape))
            for name, x in sorted(self.carried.items())
        )

    def checksum_of_carried(self) -> int | None:
        total = 0
        for name, tensor in self.carried_tensors():
            total = zlib.crc32(tensor.tobytes(), zlib.crc32(name.encode(), total))
        return total if self.carried else None

    def precision(self) -> str:
        """The dtype of most of the numbers."""
        sizes: collections.Counter[str] = collections.Counter()
        for tensor in self.found.values():
            sizes[tensor.dtype] += math.prod(tensor.shape)
        return {"BF16": "bfloat16", "F16": "float16"}.get(sizes.most_common(1)[0][0], "float32")

    def equal(self, first: str, second: str) -> bool:
        pair = self.found[first], self.found[second]
        if (shape := pair[0].shape) != pair[1].shape:
            return False
        rows = max(CHUNK // shape[1], 1)
        chunks = ((slice(i, i + rows), slice(None)) for i in range(0, shape[0], rows))
        return all(
            np.array_equal(pair[0].read(chunk).astype("f4"), pair[1].read(chunk).astype("f4"))
            for chunk in chunks
        )
