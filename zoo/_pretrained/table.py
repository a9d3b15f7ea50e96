"""Matching a model's weights with a checkpoint's tensors, by its family's table."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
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
        return self.stored.name.count("{}") + self.stored.kept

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
        kept = self.leaf.shape[self.stacked - self.stored.kept : self.stacked]
        return (
            (1,) * self.stored.leading + kept + (fused[::-1] if self.stored.transposed else fused)
        )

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

    def stored_rows(self, rows: slice = slice(None)) -> np.ndarray:
        """Where these rows of a piece lie among those of all the weights that its tensor fuses."""
        stored = self.stored
        run = self.shape[0] // stored.interleave  # of our rows, in each turn
        turn = self._rows_of(sum(stored.parts)) // stored.interleave
        before = self._rows_of(sum(stored.parts[: stored.part])) // stored.interleave
        turns, within = np.divmod(np.arange(self.shape[0])[rows], run)
        return turns * turn + before + within

    def _before(self, position: tuple[int, ...]) -> tuple[int, ...]:
        """The index of a piece in its tensor."""
        return (0,) * self.stored.leading + position[self.stacked - self.stored.kept :]

    def read(
        self, read: Callable[[Index], np.ndarray], position: tuple[int, ...], index: Index
    ) -> np.ndarray:
        """`piece[index]`, given a function that reads a slice of its tensor."""
        rows, before = self.stored_rows(index[0]), self._before(position)
        span = (slice(rows[0], rows[-1] + 1), *index[1:])
        span = span[::-1] if self.stored.transposed else span
        part = read((*(slice(i, i + 1) for i in before), *span))[(0,) * len(before)]
        part = part.T if self.stored.transposed else part
        return part if len(part) == len(rows) else part[rows - rows[0]]

    def write(self, tensor: np.ndarray, position: tuple[int, ...], piece: np.ndarray) -> None:
        place = tensor[self._before(position)]
        (place.T if self.stored.transposed else place)[self.stored_rows()] = piece[: self.shape[0]]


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


def names_in(table: Iterable[Entry], family: Family) -> set[str]:
    """Of the tensors, without the family's prefix."""
    return {name.removeprefix(family.prefix) for entry in table for _, name in entry.pieces()}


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
            if name not in fused:
                dtype = max(types[name], key=lambda dtype: dtype.itemsize)
                fused[name] = np.zeros(entry.stored_shape, dtype)
            tensor = fused[name]
            entry.write(tensor, at, whole[at])
            waiting[name] -= 1
            if not waiting[name]:
                yield name, fused.pop(name)
