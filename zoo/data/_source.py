"""Sources: anything with a length and an index."""

import abc
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import jax
import numpy as np


class Source(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class AbstractSource(abc.ABC):
    """A source of ours. Any other is read one example at a time, by one thread."""

    @property
    def in_memory(self) -> bool:
        """Whether an array of indices reads a whole batch at once."""
        return False

    @property
    def pads_batches(self) -> bool:
        """Whether a batch's shape depends on its rows, so that every host must read them all."""
        return False

    @abc.abstractmethod
    def fingerprint(self) -> int:
        """A checksum of the contents; of a large source on disk, of a sample of them."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: Any, /) -> Any: ...


def checksum(parts: Iterable[Any]) -> int:
    """Of bytes, arrays and numbers."""
    total = 0
    for part in parts:
        array = np.frombuffer(part, np.uint8) if isinstance(part, bytes) else np.asarray(part)
        data = str(array.tolist()).encode() if array.dtype.kind in "OSU" else array.tobytes()
        total = zlib.crc32(data, total)
    return total


def blocks_of(rows: Any, most: int = 256) -> Iterator[np.ndarray]:
    """All the rows in blocks of a mebibyte; beyond `most` of those, a sample."""
    size = max(2**20 // max(rows[:1].nbytes, 1), 1)
    for block in evenly_spaced(-(-len(rows) // size), most):
        yield rows[block * size : (block + 1) * size]


def evenly_spaced(count: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, min(count, most), dtype=int)).tolist()


def fingerprint_of(source: Any) -> int | None:
    """None for someone else's source, which may give other values each time it is read."""
    if isinstance(source, AbstractSource):
        return source.fingerprint()
    if not isinstance(source, list | tuple):
        return None
    # Not a sample spread over the list: a longer one that starts alike may go on from a shorter.
    leaves = jax.tree.leaves(source[:1])
    return checksum(x for x in leaves if isinstance(x, np.ndarray | int | float | str))


class ArraySource(AbstractSource):
    """Examples held in memory. An array of indices reads a whole batch at once."""

    in_memory = True

    def __init__(self, **fields: np.ndarray):
        self.fields = fields

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def fingerprint(self) -> int:
        return checksum(
            block for name in sorted(self.fields) for block in blocks_of(self.fields[name])
        )

    def __getitem__(self, index: Any) -> dict[str, Any]:
        found = {name: field[index] for name, field in self.fields.items()}
        return {name: x.item() if isinstance(x, np.generic) else x for name, x in found.items()}


class WithFields(AbstractSource):
    """A source's examples, each with a row of further arrays. Those follow from the examples."""

    def __init__(self, source: Any, fields: Mapping[str, np.ndarray]):
        self.source, self.fields = source, fields

    @property
    def in_memory(self) -> bool:
        return isinstance(self.source, AbstractSource) and self.source.in_memory

    @property
    def pads_batches(self) -> bool:
        return self.in_memory and self.source.pads_batches

    def __len__(self) -> int:
        return len(self.source)

    def fingerprint(self) -> int:
        return fingerprint_of(self.source) or 0

    def __getitem__(self, index: Any) -> dict[str, Any]:
        return {**self.source[index], **{name: x[index] for name, x in self.fields.items()}}
