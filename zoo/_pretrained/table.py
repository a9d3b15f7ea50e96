"""Matching a model's weights with a checkpoint's tensors, by its family's table."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from zoo._errors import UsageError
from zoo._sharding.annotations import Leaf, weights_in
from zoo.models._family import Family, Tensor


@dataclasses.dataclass(frozen=True)
class Entry:
    """One weight, as one stored tensor for each position along its `stacked` leading axes."""

    leaf: Leaf
    tensor: Tensor
    rows: int | None  # how many of its rows are not padding

    @property
    def stacked(self) -> int:
        return self.tensor.name.count("{}")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one unpadded piece, as we hold it."""
        first, *rest = self.leaf.shape[self.stacked :]
        return (self.rows or first, *rest)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        fused = (self.shape[0] * self.tensor.part[1], *self.shape[1:])
        return (1,) * self.tensor.leading + (fused[::-1] if self.tensor.transposed else fused)

    def name(self, position: tuple[int, ...]) -> str:
        return self.tensor.name.format(*(i + self.tensor.first for i in position))

    def pieces(self) -> Iterator[tuple[tuple[int, ...], str]]:
        return ((at, self.name(at)) for at in np.ndindex(self.leaf.shape[: self.stacked]))

    def stored_index(self, index: tuple[slice, ...]) -> tuple[slice, ...]:
        """Where a part of one piece lies in the stored tensor."""
        offset = self.tensor.part[0] * self.shape[0]
        index = (slice(index[0].start + offset, index[0].stop + offset), *index[1:])
        return (slice(0, 1),) * self.tensor.leading + (
            index[::-1] if self.tensor.transposed else index
        )

    def as_stored(self, piece: np.ndarray) -> np.ndarray:
        """A view of a piece, or of part of one, with the stored tensor's dimensions."""
        return (piece.T if self.tensor.transposed else piece)[(None,) * self.tensor.leading]


def entries(model: Any, family: Family) -> list[Entry]:
    names, found = family.names(model.config), []
    for leaf in weights_in(model):
        if ".index.init." in leaf.path:  # a BatchNorm's second copy of its statistics
            continue
        layer, _, field = leaf.path.rpartition(".")
        if (row := names.get(leaf.path) or names.get(layer)) is None:
            raise UsageError(f"{leaf.path} has no place in a {family.model.__name__} checkpoint.")
        tensor = Tensor(row) if isinstance(row, str) else row
        if leaf.path not in names:
            tensor = dataclasses.replace(tensor, name=f"{tensor.name}.{field}")
        found.append(Entry(leaf, tensor, getattr(getattr(model, layer, None), "vocab_size", None)))
    return found
