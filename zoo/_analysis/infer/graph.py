"""The dimensions of a traced computation, joined where they must be split alike."""

import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

Dim = int


@dataclasses.dataclass(eq=False)
class Value:
    """One array of the trace.

    `weights` names those that it is computed from, if it is computed from nothing else.
    `is_data` says that it is computed from the batch, and from no weight.
    """

    dims: tuple[Dim, ...]
    shape: tuple[int, ...]
    bytes: float
    is_activation: bool
    needs_gradient: bool
    weights: frozenset[str] = frozenset()
    is_data: bool = False


class Saving(NamedTuple):
    """Arithmetic that devices share if any of these dimensions is split."""

    dims: tuple[Dim, ...]
    flops: float


class Traffic(NamedTuple):
    """Bytes that move if this dimension is split. Equal `transfer`s are paid for once."""

    dim: Dim
    bytes: float
    transfer: Hashable


class Graph:
    """A union-find over dimensions. Each set is a class, which is split whole or not at all."""

    def __init__(self, devices: int):
        self.devices = devices
        self._parents: list[Dim] = []
        self._blocks: list[int] = []  # for a class, into how many equal parts it can be cut
        self._moved: list[tuple[Value, int, Value, int, int]] = []
        self.values: list[Value] = []
        self.savings: list[Saving] = []
        self.traffic: list[Traffic] = []
        self.product_bytes = 0.0
        self.not_only_added: set[str] = set()  # the weights that are more than a bias

    def value(
        self, aval: Any, is_activation: bool, needs_gradient: bool, weights: Iterable[str] = ()
    ) -> Value:
        shape = tuple(getattr(aval, "shape", ()))  # an effect's token has none
        dims = tuple(range(len(self._parents), len(self._parents) + len(shape)))
        self._parents += dims
        self._blocks += shape
        size = math.prod(shape) * aval.dtype.itemsize if shape else 4
        self.values.append(
            Value(dims, shape, size, is_activation, needs_gradient, frozenset(weights))
        )
        return self.values[-1]

    def data(self, aval: Any) -> Value:
        value = self.value(aval, is_activation=True, needs_gradient=False)
        value.is_data = True
        return value

    def find(self, dim: Dim) -> Dim:
        while self._parents[dim] != dim:
            self._parents[dim] = self._parents[self._parents[dim]]
            dim = self._parents[dim]
        return dim

    def blocks(self, dim: Dim) -> int:
        return self._blocks[self.find(dim)]

    def join(self, first: Value, i: int, second: Value, j: int) -> None:
        """Of unequal sizes, the smaller is the larger's major factor, such as its heads."""
        if first.shape[i] > 1 and second.shape[j] > 1:
            a, b = self.find(first.dims[i]), self.find(second.dims[j])
            self._parents[b], self._blocks[a] = a, math.gcd(self._blocks[a], self._blocks[b])

    def limit_blocks(self, dim: Dim, blocks: int) -> None:
        self._blocks[self.find(dim)] = math.gcd(self.blocks(dim), blocks)

    def forbid(self, dim: Dim) -> None:
        self.limit_blocks(dim, 1)

    def join_all(self, first: Value, second: Value, offset: int = 0) -> None:
        """`second` has `offset` further leading dimensions."""
        for i in range(len(first.shape)):
            self.join(first, i, second, i + offset)

    def join_moved(self, source: Value, i: int, result: Value, j: int, runs: int) -> None:
        """For a dimension that is sliced, padded or concatenated. `finish` settles it."""
        self._moved.append((source, i, result, j, runs))

    def forward(self, dim: Dim, moved: Value, runs: int) -> None:
        self.traffic.append(Traffic(dim, moved.bytes * runs, (moved, "forward")))

    def backward(self, dim: Dim, moved: Value, runs: int) -> None:
        if moved.needs_gradient:
            self.traffic.append(Traffic(dim, moved.bytes * runs, (moved, "backward")))

    def finish(self) -> None:
        """The compiler carries a split through a slice, and exchanges what lands elsewhere."""
        for source, i, result, j, runs in self._moved:
            ends = source.dims[i], result.dims[j]
            if math.gcd(*map(self.blocks, ends)) % self.devices == 0:
                self.join(source, i, result, j)
                piece = min(source, result, key=lambda value: value.bytes)
                size = piece.bytes * runs * (2 if source.needs_gradient else 1) / self.devices
                self.traffic.append(Traffic(ends[0], size, (source, result)))
            else:
                self.forward(ends[0], source, runs)
                self.backward(ends[1], result, runs)
