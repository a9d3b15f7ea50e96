"""Batches in an order that depends on the seed alone."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from zoo._base import UsageError, check_count, without_orbax_deprecations
from zoo.data._source import AbstractSource, ArraySource, Source

# From a batch's size to the rows of it that this host's devices need.
Share = Callable[[int], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Batches:
    source: Source
    batch_size: int
    shuffle: bool
    seed: int
    epochs: int | None
    drop_remainder: bool
    workers: int | None

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(len(self.source), self.batch_size)
        return whole + (rest > 0 and not self.drop_remainder)

    @property
    def order(self) -> dict[str, Any]:
        """All that decides which examples a step gets."""
        names = ("batch_size", "shuffle", "seed", "drop_remainder")
        return {"examples": len(self.source), **{name: int(getattr(self, name)) for name in names}}

    @property
    def steps(self) -> int | None:
        return None if self.epochs is None else self.epochs * self.steps_per_epoch

    def __len__(self) -> int:
        if self.steps is None:
            raise TypeError("Batches with epochs=None have no end, and so no length.")
        return self.steps

    def __iter__(self) -> Iterator[PyTree]:
        return self.from_step(0)

    def from_step(self, step: int, share: Share | None = None) -> Iterator[PyTree]:
        """The batches that follow the first `step`, without reading those.

        With `share`, only the rows that it names are read, and the others are zeros.
        """
        shuffled = functools.lru_cache(2)(self._shuffled)

        def read(step: int) -> PyTree:
            epoch, at = divmod(step, self.steps_per_epoch)
            rows = np.arange(
                at * self.batch_size, min((at + 1) * self.batch_size, len(self.source))
            )
            rows = shuffled(epoch)[rows] if self.shuffle else rows
            if share is None or (self._in_memory and self.source.pads_batches):  # type: ignore[attr-defined]
                return self._read(rows)
            own = share(len(rows))
            return jax.tree.map(lambda x: _spread(x, own, len(rows)), self._read(rows[own]))

        steps = range(step, sys.maxsize // 2 if self.epochs is None else len(self))
        workers = self._workers()
        return _in_parallel(read, steps, workers) if workers and steps else map(read, steps)

    @property
    def _in_memory(self) -> bool:
        return isinstance(self.source, AbstractSource) and self.source.in_memory

    def _workers(self) -> int:
        if self.workers is not None:
            return self.workers
        if isinstance(self.source, list | tuple) or self._in_memory:
            return 0
        # Others' sources may not be safe to share among threads.
        return min(os.cpu_count() or 1, 16) if isinstance(self.source, AbstractSource) else 1

    def _shuffled(self, epoch: int) -> np.ndarray:
        # Unlike Generator's, RandomState's stream is the same in every NumPy release.
        return np.random.RandomState([self.seed, epoch]).permutation(len(self.source))

    def _read(self, rows: np.ndarray) -> PyTree:
        if self._in_memory:
            return self.source[rows]

        def stack(*fields: Any) -> np.ndarray:
            if len(shapes := {np.shape(field) for field in fields}) > 1:
                raise UsageError(
                    f"Examples of shapes {min(shapes)} and {max(shapes)} cannot share a batch. "
                    "For images, give a size: zoo.data.load(path, size=192)."
                )
            return np.stack(fields)

        examples = [self.source[int(row)] for row in rows]
        return jax.tree.map(stack, *examples, is_leaf=_is_numbers)


def _is_numbers(x: Any) -> bool:
    """A list of numbers, or of such lists, is one field."""
    return type(x) is list and (not x or np.isscalar(x[0]) or _is_numbers(x[0]))


def _spread(x: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    whole = np.zeros((size, *x.shape[1:]), x.dtype)
    whole[rows] = x
    return whole


def _in_parallel(read: Callable[[int], PyTree], steps: range, workers: int) -> Iterator[PyTree]:
    with without_orbax_deprecations():
        import grain

    options = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=2 * workers)
    iterator = iter(
        grain.MapDataset.range(steps.start, steps.stop).map(read).to_iter_dataset(options)
    )
    try:
        yield from iterator
    finally:
        iterator.close()


def batches(
    source: Source,
    batch_size: int,
    shuffle: bool = True,
    seed: int = 0,
    epochs: int | None = 1,
    *,
    drop_remainder: bool = False,
    workers: int | None = None,
) -> Batches:
    """Batches of NumPy arrays, which can be iterated again, and resumed with `.from_step(n)`.

    Args:
        source: anything with `__len__` and `__getitem__`, or a dict of arrays.
        batch_size: the number of examples in a batch, over all devices and hosts.
        shuffle: whether each epoch has a random order of its own.
        seed: alone decides those orders.
        epochs: how often to go through the source. None never ends.
        drop_remainder: whether to leave out the short batch that ends an epoch.
        workers: how many threads read ahead. By default there are none for what is in memory, one
            a core, up to 16, for files that zoo reads, and one for any other source.
    """
    check_count("batch_size", batch_size)
    check_count("seed", seed, 0)
    check_count("epochs", 1 if epochs is None else epochs)
    check_count("workers", workers or 0, 0)
    if isinstance(source, dict):
        if len(lengths := {len(field) for field in source.values()}) != 1:
            raise UsageError(f"The fields must have one length, but have {sorted(lengths)}.")
        source = ArraySource(**{name: np.asarray(field) for name, field in source.items()})
    result = Batches(source, batch_size, shuffle, seed, epochs, drop_remainder, workers)
    if not result.steps_per_epoch:
        raise UsageError(f"The source has {len(source)} examples: too few for a single batch.")
    return result
