"""Sources: anything with a length and an index."""

import abc
from typing import Any, Protocol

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

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: Any, /) -> Any: ...


class ArraySource(AbstractSource):
    """Examples held in memory. An array of indices reads a whole batch at once."""

    in_memory = True

    def __init__(self, **fields: np.ndarray):
        self.fields = fields

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def __getitem__(self, index: Any) -> dict[str, Any]:
        found = {name: field[index] for name, field in self.fields.items()}
        return {name: x.item() if isinstance(x, np.generic) else x for name, x in found.items()}
