"""Batches in an order that depends on the seed alone."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import PyTree

from zoo._errors import UsageError, check_count
from zoo.data._source import ArraySource, Source


@dataclasses.dataclass(frozen=True)
class Batches:
    source: Source
    batch_size: int
    shuffle: bool
    seed: int
    epochs: int | None
    drop_remainder: bool

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(len(self.source), self.batch_size)
        return whole + (rest > 0 and not self.drop_remainder)

    def __len__(self) -> int:
        if self.epochs is None:
            raise TypeError("Batches with epochs=None have no end, and so no length.")
        return self.epochs * self.steps_per_epoch

    def __iter__(self) -> Iterator[PyTree]:
        return self.from_step(0)

    def from_step(self, step: int) -> Iterator[PyTree]:
        """The batches that follow the first `step`, without reading those."""
        return map(self._read, self._indices(step))

    def _indices(self, step: int) -> Iterator[np.ndarray]:
        first, skipped = divmod(step, self.steps_per_epoch)
        for epoch in itertools.count(first) if self.epochs is None else range(first, self.epochs):
            order = np.arange(len(self.source))
            if self.shuffle:
                # Unlike Generator's, RandomState's stream is the same in every NumPy release.
                np.random.RandomState([self.seed, epoch]).shuffle(order)
            for i in range(skipped if epoch == first else 0, self.steps_per_epoch):
                yield order[i * self.batch_size : (i + 1) * self.batch_size]

    def _read(self, indices: np.ndarray) -> PyTree:
        if isinstance(self.source, ArraySource):
            return self.source[indices]
        examples = [self.source[int(i)] for i in indices]
        return jax.tree.map(lambda *xs: np.stack(xs), *examples, is_leaf=lambda x: type(x) is list)


def batches(
    source: Source,
    batch_size: int,
    shuffle: bool = True,
    seed: int = 0,
    epochs: int | None = 1,
    *,
    drop_remainder: bool = False,
) -> Batches:
    """Batches of NumPy arrays from anything with `__len__` and `__getitem__`.

    The result can be iterated again, and resumed with `.from_step(n)`. Each epoch has its own
    order and ends with a short batch, unless `drop_remainder`. `epochs=None` never ends.
    """
    check_count("batch_size", batch_size)
    check_count("seed", seed, 0)
    if epochs is not None:
        check_count("epochs", epochs)
    if isinstance(source, dict):
        if len(lengths := {len(field) for field in source.values()}) != 1:
            raise UsageError(f"The fields must have one length, but have {sorted(lengths)}.")
        source = ArraySource(**{name: np.asarray(field) for name, field in source.items()})
    result = Batches(source, batch_size, shuffle, seed, epochs, drop_remainder)
    if not result.steps_per_epoch:
        raise UsageError(f"The source has {len(source)} examples: too few for a single batch.")
    return result
