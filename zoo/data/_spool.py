"""Arrays that may be too large for memory."""

import array
import dataclasses
import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

IN_MEMORY = 2**26  # bytes; more than this is read from a file, row by row


class FileRows:
    """Rows read from an open file when indexed. A memory map's would stay resident."""

    def __init__(self, file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: Any):
        self.file, self.offset, self.shape, self.dtype = file, offset, shape, np.dtype(dtype)
        weakref.finalize(self, file.close)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, slice):
            start, stop, _ = index.indices(len(self))
            size = math.prod(self.shape[1:]) * self.dtype.itemsize
            data = os.pread(self.file.fileno(), (stop - start) * size, self.offset + start * size)
            return np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])
        if np.ndim(index):
            return np.concatenate([self[i : i + 1] for i in index])
        return self[index : index + 1][0]


Rows = np.ndarray | FileRows


def collect(blocks: Iterable[np.ndarray], row_shape: tuple[int, ...], dtype: Any) -> Rows:
    """Joins blocks of rows: in memory while they are small, else in a temporary file."""
    file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
    try:
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).tobytes())
    except BaseException:
        file.close()
        raise
    size = file.tell()
    if size > IN_MEMORY:
        file.flush()
        count = size // (math.prod(row_shape) * np.dtype(dtype).itemsize)
        return FileRows(file, 0, (count, *row_shape), dtype)
    with file:
        file.seek(0)
        return np.frombuffer(file.read(), dtype).reshape(-1, *row_shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """Arrays of different lengths, end to end."""

    values: Rows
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
