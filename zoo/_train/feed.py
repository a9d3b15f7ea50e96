"""Preparing batches for dispatch."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from zoo._base import UsageError
from zoo._sharding import checked_batch, is_key, place_batch, rows_of_this_host
from zoo._train.program import batch_signature
from zoo.data import Batches


@runtime_checkable
class HasEpochs(Protocol):
    """Batches that say how many of them make an epoch."""

    @property
    def steps_per_epoch(self) -> int: ...


class Chunk(NamedTuple):
    """One batch on the devices, or `steps` of them at the start of a longer stack."""

    data: PyTree
    steps: int
    stacked: bool


def check_iterable(batches: Iterable[PyTree], name: str) -> None:
    if isinstance(batches, dict) or hasattr(batches, "shape"):
        raise UsageError(f"{name} must be an iterable of batches. For one batch, pass [batch].")


def batches_from(batches: Iterable[PyTree], position: int, mesh: Mesh) -> Iterator[PyTree]:
    """Skips `position` batches. Of our own, each host reads only the rows that it needs."""
    if not isinstance(batches, Batches):
        return itertools.islice(batches, position, None)
    several = jax.process_count() > 1
    return batches.from_step(
        position, functools.partial(rows_of_this_host, mesh) if several else None
    )


def _on_host(x: object) -> bool:
    if not isinstance(x, jax.Array):
        return True
    return x.is_fully_addressable and not is_key(x) and next(iter(x.devices())).platform == "cpu"


def chunks(
    batches: Iterable[PyTree],
    mesh: Mesh,
    capacity: Callable[[PyTree], int],
    ends_after: Callable[[int], bool],
) -> Iterator[Chunk]:
    """Groups like batches. A chunk ends where `ends_after(batches taken)` says so."""
    stack: list[np.ndarray] = []
    filled, signature, structure = 0, None, None

    def flush() -> Iterator[Chunk]:
        nonlocal filled
        if filled:
            steps, filled = filled, 0
            yield Chunk(place_batch(jax.tree.unflatten(structure, stack), mesh, 1), steps, True)

    try:
        for taken, batch in enumerate(map(checked_batch, batches), start=1):
            leaves = jax.tree.leaves(batch)
            if (found := batch_signature(batch)) != signature:
                yield from flush()
                signature, structure, room = found, jax.tree.structure(batch), capacity(batch)
            if room == 1 or not leaves or not all(map(_on_host, leaves)):
                yield from flush()
                yield Chunk(place_batch(batch, mesh), 1, False)
                continue
            if not filled:
                stack = [np.zeros((room, *x.shape), x.dtype) for x in leaves]
            for rows, x in zip(stack, leaves, strict=True):
                rows[filled] = x  # copied at once: a loader may reuse its buffer
            filled += 1
            if filled == room or ends_after(taken):
                yield from flush()
    except Exception:
        yield from flush()  # as in a loop of steps, the batches before a bad one are trained on
        raise
    yield from flush()
