"""Matching a model's weights with a checkpoint's tensors, by its family's table."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from zoo._base import UsageError
from zoo._sharding import Leaf, parts_of, to_host, weights_in
from zoo.models import Family, StoredWeight
from zoo.nn import AbstractVocabulary

Index = tuple[slice, ...]


@dataclasses.dataclass(frozen=True)
class Entry:
    """One weight, as one stored piece for each position along its `stacked` leading axes."""

    leaf: Leaf
    stored: StoredWeight
    rows: int | None  # how many of its rows are not padding

    @property
    def stacked(self) -> int:
        return self.stored.name.count("{}")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one unpadded piece, as we hold it."""
        first, *rest = self.leaf.shape[self.stacked :]
        return (self.rows or first, *rest)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if not self.leaf.shape:
            return ()
        fused = (self._rows_of(sum(self.stored.parts)), *self.shape[1:])
        return (1,) * self.stored.leading + (fused[::-1] if self.stored.transposed else fused)

    def untransposed(self) -> "Entry":
        """As if the tensor were stored as `(out, in)`."""
        return dataclasses.replace(self, stored=dataclasses.replace(self.stored, transposed=False))

    def _rows_of(self, size: int) -> int:
        """The rows that a size in `parts` stands for."""
        return self.shape[0] * size // self.stored.parts[self.stored.part]

    def name(self, position: tuple[int, ...]) -> str:
        layer = [self.stored.first + i * self.stored.step for i in position[:1]]
        return self.stored.name.format(*layer, *position[1:])

    def pieces(self) -> Iterator[tuple[tuple[int, ...], str]]:
        return ((at, self.name(at)) for at in np.ndindex(self.leaf.shape[: self.stacked]))

    def locate(self, index: Index, part: np.ndarray) -> Iterator[tuple[Index, np.ndarray]]:
        """Where `part`, which is `piece[index]`, lies in the stored tensor.

        Each result is an index into that tensor, and a view of `part` with the same dimensions.
        """
        stored, (rows, *rest) = self.stored, index
        run = self.shape[0] // stored.interleave  # of our rows, in each turn
        turn = self._rows_of(sum(stored.parts)) // stored.interleave
        before = self._rows_of(sum(stored.parts[: stored.part])) // stored.interleave
        for i in range(stored.interleave):
            start, stop = max(rows.start, i * run), min(rows.stop, (i + 1) * run)
            if start >= stop:
                continue
            shift = i * (turn - run) + before
            where = (slice(start + shift, stop + shift), *rest)
            view = part[start - rows.start : stop - rows.start]
            if stored.transposed:
                where, view = where[::-1], view.T
            yield (slice(0, 1),) * stored.leading + where, view[(None,) * stored.leading]


def entries(model: Any, family: Family) -> list[Entry]:
    names, tables, found = family.names(model.config), parts_of(model, AbstractVocabulary), []
    for leaf in weights_in(model):
        if leaf.is_initial_state:  # a BatchNorm's second copy of its statistics
            continue
        layer, _, field = leaf.path.rpartition(".")
        if (row := names.get(leaf.path) or names.get(layer)) is None:
            raise UsageError(
                f"{leaf.path} has no place in a {family.model.__name__} checkpoint: the family's "
                f"names have neither it nor {layer or 'its layer'}."
            )
        stored = StoredWeight(name=row) if isinstance(row, str) else row
        if leaf.path not in names:
            stored = dataclasses.replace(stored, name=f"{stored.name}.{field}")
        if not leaf.stacks <= stored.name.count("{}") < max(len(leaf.shape), 1):
            raise UsageError(
                f"{leaf.path} has shape {leaf.shape} with {leaf.stacks} layer axes, but is named "
                f"{stored.name}. Write one {{}} in the name for each such axis."
            )
        found.append(Entry(leaf, stored, tables[layer].vocab_size if layer in tables else None))
    places: dict[tuple[str, int], str] = {}
    for entry in found:
        place = entry.name((0,) * entry.stacked), entry.stored.part
        if (other := places.setdefault(place, entry.leaf.path)) != entry.leaf.path:
            raise UsageError(
                f"{other} and {entry.leaf.path} have one place in a checkpoint, {place[0]}. Give "
                "each its own name, or its own part of a StoredWeight."
            )
    return found


def stored_tensors(table: list[Entry]) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor, as soon as all the weights that it fuses are in it."""
    waiting = collections.Counter(name for entry in table for _, name in entry.pieces())
    fused: dict[str, np.ndarray] = {}
    types = collections.defaultdict(list)  # a merged weight is wider than those beside it
    for entry in table:
        for _, name in entry.pieces():
            types[name].append(entry.leaf.value.dtype)
    for entry in table:
        whole = to_host(entry.leaf.value)
        if not whole.shape:
            yield entry.name(()), whole
            continue
        for at, name in entry.pieces():
            # Copied into place: safetensors would silently scramble a transposed view.
            dtype = max(types[name], key=lambda dtype: dtype.itemsize)
            tensor = fused.setdefault(name, np.zeros(entry.stored_shape, dtype))
            for where, part in entry.locate(tuple(slice(0, n) for n in entry.shape), whole[at]):
                tensor[where] = part
            waiting[name] -= 1
            if not waiting[name]:
                yield name, fused.pop(name)
