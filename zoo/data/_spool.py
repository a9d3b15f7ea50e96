"""Arrays that may be too large for memory."""

import array
import dataclasses
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

IN_MEMORY = 2**26  # bytes; more than this is mapped from a file


def collect(blocks: Iterable[np.ndarray], row_shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Joins blocks of rows: in memory while they are small, else in a temporary file."""
    with tempfile.SpooledTemporaryFile(IN_MEMORY) as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).tobytes())
        is_large = file.tell() > IN_MEMORY
        file.seek(0)
        flat = np.memmap(file, dtype, "r") if is_large else np.frombuffer(file.read(), dtype)  # type: ignore[call-overload]
    return np.asarray(flat).reshape(-1, *row_shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """Arrays of different lengths, end to end."""

    values: np.ndarray
    bounds: np.ndarray

    @classmethod
    def collect(
        cls, arrays: Iterable[np.ndarray], row_shape: tuple[int, ...], dtype: Any
    ) -> "Ragged":
        bounds = array.array("q", [0])

        def noting_bounds() -> Iterator[np.ndarray]:
            for x in arrays:
                bounds.append(bounds[-1] + len(x))
                yield x

        return cls(collect(noting_bounds(), row_shape, dtype), np.frombuffer(bounds, np.int64))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.values[self.bounds[index] : self.bounds[index + 1]]
